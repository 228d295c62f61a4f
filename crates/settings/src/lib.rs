//! Settings layers, folder trust and server approval.
