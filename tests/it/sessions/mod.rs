//! Sessions through the API: routing, hibernation, restarts and retries.
