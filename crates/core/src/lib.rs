//! The agent that every front end drives.
