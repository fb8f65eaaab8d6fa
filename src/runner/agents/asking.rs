//! What the drivers that relay model calls share: when a call is tried again, and the limits on what it holds.

use std::time::Duration;

use axum::http::StatusCode;

use super::refused::Refused;
use crate::failure::{Code, Failure};
use crate::runner::reply::Reply;
use crate::runner::uplink::{ModelCall, Uplink};
use crate::turn::{ToolCall, Usage};

pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The client's calls go into the result, which must fit one line of the journal.
const MAX_ARGUMENT_BYTES: usize = 1 << 20;
/// The pause before each retry.
const PAUSES: &[Duration] = &[Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1500)];

/// The tries of one model call.
pub struct Tries<'a> {
    uplink: &'a Uplink,
    call: &'a ModelCall,
    preferred: Option<&'a ModelCall>,
    pauses: std::slice::Iter<'static, Duration>,
    /// The link's generation when the last try began.
    generation: u64,
}

impl<'a> Tries<'a> {
    /// `preferred` is tried first, and `call` takes over if the provider finds fault with it.
    pub fn new(uplink: &'a Uplink, call: &'a ModelCall, preferred: Option<&'a ModelCall>) -> Self {
        Self { uplink, call, preferred, pauses: PAUSES.iter(), generation: 0 }
    }

    pub fn begin(&mut self) -> &'a ModelCall {
        self.generation = self.uplink.generation();
        self.preferred.unwrap_or(self.call)
    }

    /// Takes back what a failed try has said, and waits for the next one if there is to be one.
    pub async fn failed(&mut self, refused: Refused, used: Usage, reply: Option<&mut Reply>) -> Result<(), Refused> {
        if let Some(reply) = reply {
            reply.retract().await;
            reply.used(used).await;
        }
        if refused.status == StatusCode::BAD_REQUEST && self.preferred.take().is_some() {
            return Ok(());
        }
        if !refused.is_passing() {
            return Err(refused);
        }
        // A call that a restart of the gateway cut is not the provider's fault, and is not counted against it.
        if self.uplink.generation() == self.generation {
            tokio::time::sleep(*self.pauses.next().ok_or(refused)?).await;
        }
        Ok(())
    }
}

pub fn check_arguments(calls: &[ToolCall]) -> Result<(), Failure> {
    if calls.iter().map(|call| call.arguments.len()).sum::<usize>() > MAX_ARGUMENT_BYTES {
        return Err(Failure::new(Code::OutputTooLarge, "The arguments of the model's tool calls exceed 1 MiB."));
    }
    Ok(())
}

/// The providers' rule for names and ids. Different texts stay different.
pub fn valid_name(text: &str) -> String {
    let allowed = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    if (1..=64).contains(&text.len()) && text.chars().all(|c| allowed(&c)) {
        return text.to_owned();
    }
    let kept: String = text.chars().map(|c| if allowed(&c) { c } else { '_' }).take(48).collect();
    format!("{kept}_{}", &blake3::hash(text.as_bytes()).to_hex()[..8])
}
