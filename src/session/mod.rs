//! Sessions and their turns. Nothing here knows about HTTP clients or OpenAI.

mod ask;

pub use ask::{Ask, Attendance, Retry, Target};
