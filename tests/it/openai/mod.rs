//! OpenAI's APIs, as clients see them.
