//! Installing agents into the data directory.
