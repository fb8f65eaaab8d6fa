//! A timed turn.

use crate::figures::Times;
use crate::support::Conversation;

pub const PIPES: &str = "[profiles.pipes]\ntransport = 'pipes'\n";

/// One turn, to the last byte of its reply. The checks against OpenAI's specification are left out of its time.
pub async fn turn(chat: &mut Conversation, times: &mut Times, text: &str) -> String {
    let reply = times.take(chat.ask(text).unchecked()).await.ok();
    chat.keep(&reply);
    reply.session()
}
