//! OpenAI's APIs: wire shapes become turns, and events become frames.
