//! Model APIs behind one event stream.
