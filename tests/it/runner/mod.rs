//! The runner and its drivers, from the gateway's end of the link.
