//! The mailboxes of the sessions that have a task. A session without one costs no memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::machine::Input;
use crate::id::SessionId;

/// Guards send from `drop`, which cannot wait, so the channel has no bound of its own. Each message in it belongs to a
/// request that is being served.
pub type MailboxSender = mpsc::UnboundedSender<Input>;

#[derive(Default)]
pub struct Registry(Mutex<HashMap<SessionId, MailboxSender>>);

/// A task's end of its mailbox. Dropping it, in a panic too, makes way for a new task.
pub struct Mailbox {
    registry: Arc<Registry>,
    id: SessionId,
    pub sender: MailboxSender,
    pub inputs: mpsc::UnboundedReceiver<Input>,
}

impl Registry {
    /// Sends an input to a session. If the session has no task, this returns a new mailbox, for which one must start.
    #[must_use]
    pub fn send(self: &Arc<Self>, id: &SessionId, input: Input) -> Option<Mailbox> {
        let mut all = self.0.lock();
        let mut mailbox = None;
        let sender = all.entry(id.clone()).or_insert_with(|| {
            let (sender, inputs) = mpsc::unbounded_channel();
            mailbox = Some(Mailbox { registry: self.clone(), id: id.clone(), sender: sender.clone(), inputs });
            sender
        });
        let _ = sender.send(input);
        mailbox
    }

    pub fn ids(&self) -> Vec<SessionId> {
        self.0.lock().keys().cloned().collect()
    }

    /// Sends an input that matters only to a session that has a task.
    pub fn notify(&self, id: &SessionId, input: Input) {
        if let Some(sender) = self.0.lock().get(id) {
            let _ = sender.send(input);
        }
    }
}

impl Mailbox {
    /// Takes the mailbox out of the registry, unless it holds a message.
    pub fn close_if_empty(&self) -> bool {
        let mut all = self.registry.0.lock();
        let is_empty = self.inputs.is_empty();
        if is_empty {
            all.remove(&self.id);
        }
        is_empty
    }

    /// Takes the mailbox out of the registry, and returns what it holds.
    pub fn into_inputs(mut self) -> Vec<Input> {
        self.registry.0.lock().remove(&self.id);
        std::iter::from_fn(|| self.inputs.try_recv().ok()).collect()
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        let mut all = self.registry.0.lock();
        if all.get(&self.id).is_some_and(|sender| sender.same_channel(&self.sender)) {
            all.remove(&self.id);
        }
    }
}
