//! What each back end promises.
