//! The OpenAI routes, as clients see them.
