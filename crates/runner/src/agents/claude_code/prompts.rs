//! Matches the prompts that are submitted in the CLI with the runner's turns.
//!
//! The mod holds each prompt until it gets a [`PromptHandoff`]. If the runner has just submitted that prompt, its turn
//! is running already. Otherwise a person has typed it. It then goes to the gateway, and comes back as a turn.

use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::terminal::TypedPrompt;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot;

use crate::keyboard::{Keyboard, Submission};

/// A prompt whose viewer has left may have reached the gateway, so it waits this long for its turn.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(10);

/// The prompt and settings that the mod applies to the turn.
#[derive(Clone, Serialize)]
pub struct PromptHandoff {
    pub text: Option<String>,
    pub model: Option<String>,
    pub effort: Option<&'static str>,
    pub is_warm_up: bool,
    /// Whether calls of tools run without approval.
    pub allows_tools: bool,
}

pub type Asker = oneshot::Sender<PromptHandoff>;

/// Clones share the state of one process.
#[derive(Clone, Default)]
pub struct Prompts(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// A person's prompt that waits for its turn.
    held: Option<(String, Asker)>,
    /// Whether the runner has submitted a prompt, and the mod has yet to ask about it.
    is_expected: bool,
    /// Whether the CLI has been given a turn, and has not reported its end.
    is_in_turn: bool,
}

impl Prompts {
    pub fn expect(&self) {
        *self.0.lock() = State { held: None, is_expected: true, is_in_turn: true };
    }

    /// Whether the prompt that the mod asks about is the runner's.
    pub fn take_expected(&self) -> bool {
        std::mem::take(&mut self.0.lock().is_expected)
    }

    /// Sends a person's prompt to the gateway, and waits for its turn. The error says why there is none.
    pub async fn hold(&self, prompt: TypedPrompt, keyboard: &Keyboard) -> Result<PromptHandoff, String> {
        let nobody = || "Nobody is attached who could have typed this.".to_owned();
        let typist = keyboard.typist().ok_or_else(nobody)?;
        let ((asker, handoff), (failure, failed)) = (oneshot::channel(), oneshot::channel());
        let text = prompt.text.clone();
        typist.try_send(Submission { prompt, failure }).map_err(|_| nobody())?;
        self.0.lock().held = Some((text, asker));
        let refusal = async {
            let Ok(reason) = failed.await else {
                tokio::time::sleep(ORPHAN_PATIENCE).await;
                return nobody();
            };
            reason
        };
        tokio::select! {
            biased;
            Ok(handoff) = handoff => Ok(handoff),
            reason = refusal => Err(reason),
        }
    }

    pub fn holds(&self, text: &str) -> bool {
        self.0.lock().held.as_ref().is_some_and(|(held, asker)| held == text && !asker.is_closed())
    }

    /// Gives the held prompt its turn.
    pub fn release(&self, handoff: PromptHandoff) {
        let mut state = self.0.lock();
        state.is_in_turn = true;
        if let Some((_, asker)) = state.held.take() {
            let _ = asker.send(handoff);
        }
    }

    pub fn is_in_turn(&self) -> bool {
        self.0.lock().is_in_turn
    }

    /// Returns whether a turn was open.
    pub fn end_turn(&self) -> bool {
        std::mem::take(&mut self.0.lock().is_in_turn)
    }
}
