//! One run: prompting the agent, and answering its model calls until it is done.

use std::time::Duration;

use moorage_protocol::turn::StopReason;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Process, RpcDriver, TranscriptCursor};
use crate::model::{CallKind, LastExchange, ModelTurn, Prompt};
use crate::reply::ReplyWriter;
use crate::run::{End, RunInput};

/// After a halt, the agent gets this long to make its next model call, which ends its turn cleanly. Then it is
/// cancelled.
pub const GRACE: Duration = Duration::from_millis(100);
/// The same in the warm-up turn, which is halted from its start.
const WARM_UP_GRACE: Duration = Duration::from_secs(60);

pub struct FinishedRun {
    pub end: End,
    /// Whether the agent's transcript is exactly what was reported.
    pub is_exact: bool,
    /// Whether the process can take another turn.
    pub is_usable: bool,
    pub last_exchange: Option<LastExchange>,
}

/// Runs a turn that has no input and that the model never sees. Returns whether the process can take another.
pub async fn warm_up(driver: &RpcDriver, process: &mut Process, cursor: &mut TranscriptCursor) -> bool {
    let mut reply = ReplyWriter::unseen();
    reply.halt().cancel();
    run(driver, process, cursor, Prompt::empty(), &RunInput::default(), &mut reply, WARM_UP_GRACE).await.is_usable
}

pub async fn run(
    driver: &RpcDriver,
    process: &mut Process,
    cursor: &mut TranscriptCursor,
    prompt: Prompt,
    input: &RunInput,
    reply: &mut ReplyWriter,
    grace: Duration,
) -> FinishedRun {
    let Process { piped, host, calls, .. } = process;
    while calls.try_recv().is_ok() {}
    let (halt, cancel, session) = (reply.halt(), CancellationToken::new(), cursor.session.clone());
    let mut turn = ModelTurn::new(&driver.client, input, input.settings.effort, reply);
    let mut auxiliary_calls = JoinSet::new();
    let serve = async {
        loop {
            let must_cancel = !(cancel.is_cancelled() || turn.is_over && turn.running.is_empty());
            tokio::select! {
                biased;
                Some(used) = auxiliary_calls.join_next() => turn.reply.used(used.unwrap_or_default()).await,
                Some(call) = calls.recv() => {
                    turn.report_results(&call, |text| text).await;
                    match driver.program.kind_of(&call, &session) {
                        CallKind::Main if call.streams() => {
                            let delivery = turn.serve(call).await;
                            // After a compaction, OpenCode would ask the model to continue even though it has given its
                            // final answer.
                            turn.is_over |= delivery.ends_turn;
                            delivery.send();
                        }
                        kind => _ = auxiliary_calls.spawn(driver.client.clone().auxiliary_call(call, kind)),
                    }
                }
                () = async { halt.cancelled().await; tokio::time::sleep(grace).await }, if must_cancel => cancel.cancel(),
                else => std::future::pending().await,
            }
        }
    };
    let prompted = tokio::select! {
        prompted = piped.run_until_exit(host.prompt(cursor, prompt, &cancel)) => prompted,
        never = serve => never,
    };
    while let Some(used) = auxiliary_calls.try_join_next() {
        turn.reply.used(used.unwrap_or_default()).await;
    }

    let is_alive = !piped.terminal.has_exited();
    let (end, is_exact, is_usable) = match (prompted, turn.end()) {
        // The provider's error is more informative than the agent's description of it.
        (prompted, Some(end)) if end.failure.is_some() && is_alive => (end, prompted.is_ok() && turn.is_over, true),
        (Err(failure), _) => (End::failed(failure), false, false),
        _ if cancel.is_cancelled() => (End::new(StopReason::Interrupted), false, true),
        (Ok(()), Some(end)) => (end, true, true),
        (Ok(()), None) => {
            let what = format!("{} ended the turn without asking the model.", driver.agent.driver.title());
            (End::failed(driver.context.screen.failure(&what)), false, false)
        }
    };
    FinishedRun { end, is_exact, is_usable, last_exchange: turn.last_exchange }
}
