//! The routing rules, as data in and a decision out.
