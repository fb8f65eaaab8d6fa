//! One turn, from its input to its outcome, whatever the driver does.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::agents::{Driver, End};
use super::format::Rules;
use super::journal::Journal;
use super::marks::Mark;
use super::reply::{Cut, MAX_TEXT_BYTES, Reply};
use crate::failure::{Code, Failure};
use crate::turn::{Message, Outcome, Part, Settings, StopReason};

/// How often a reply that breaks the rules goes back to the agent.
const MAX_CORRECTIONS: usize = 2;
/// A driver that has not ended its turn this long after being halted loses its agent.
const HALT_LIMIT: Duration = Duration::from_millis(1800);

pub struct Conducted {
    pub outcome: Outcome,
    pub mark: Option<Mark>,
    /// The driver was left in the middle of its run, and must be dropped.
    pub abandoned: bool,
}

pub async fn conduct(
    driver: &mut dyn Driver,
    input: Vec<Message>,
    mut settings: Settings,
    journal: &Journal,
    halt: &CancellationToken,
) -> Conducted {
    let started = Instant::now();
    let rules = Rules::impose(&mut settings);
    let held = rules.as_ref().is_ok_and(Rules::hold_text);
    let mut reply = Reply::new(journal.clone(), halt.clone(), &settings.stop, held);

    let work = async { converse(driver, input, Arc::new(settings), &rules?, &mut reply).await };
    let overdue = async {
        halt.cancelled().await;
        tokio::time::sleep(HALT_LIMIT).await;
    };
    let (ended, abandoned) = tokio::select! {
        ended = AssertUnwindSafe(work).catch_unwind() => match ended {
            Ok(ended) => (ended, false),
            Err(_) => (Err(Failure::internal("a driver panicked")), true),
        },
        () = overdue => (Ok(End::new(StopReason::Interrupted)), true),
    };

    reply.flush().await;
    let (outcome, mark) = match (ended, reply.cut) {
        (_, Some(Cut::TooLarge)) => {
            let limit = MAX_TEXT_BYTES >> 20;
            let message = format!("The reply grew beyond {limit} MiB. Have long output written to a file.");
            (Outcome::failed(Failure::new(Code::OutputTooLarge, message)), None)
        }
        (Err(failure), _) => (Outcome::failed(failure), None),
        (Ok(end), Some(Cut::StopSequence)) if end.calls.is_empty() => {
            (Outcome::new(StopReason::StopSequence), end.mark)
        }
        (Ok(End { reason, calls, mark }), _) => (Outcome { calls, ..Outcome::new(reason) }, mark),
    };
    let duration_ms = started.elapsed().as_millis() as u64;
    Conducted { outcome: Outcome { acted: reply.acted, usage: reply.usage, duration_ms, ..outcome }, mark, abandoned }
}

/// Runs the agent until its reply keeps the rules.
async fn converse(
    driver: &mut dyn Driver,
    mut input: Vec<Message>,
    settings: Arc<Settings>,
    rules: &Rules,
    reply: &mut Reply,
) -> Result<End, Failure> {
    let mut corrections = 0;
    loop {
        let end = driver.run(input, settings.clone(), reply).await?;
        if !matches!(end.reason, StopReason::EndTurn | StopReason::StopSequence | StopReason::ToolCalls) {
            // What was held is never shown, so the transcript has words that the client has not.
            return Ok(End { mark: end.mark.filter(|_| !rules.hold_text()), ..end });
        }
        if !rules.hold_text() {
            return Ok(end);
        }
        let fault = match rules.check(reply.message(), &end.calls, &settings).map(str::to_owned) {
            Ok(text) => {
                reply.release(&text).await;
                return Ok(End { mark: end.mark.filter(|_| reply.cut.is_none()), ..end });
            }
            Err(fault) => fault,
        };
        if corrections == MAX_CORRECTIONS || !driver.takes_corrections() {
            let message = format!("After {corrections} corrections, {fault}. Try again, or ask for less.");
            return Err(Failure::new(Code::InvalidOutput, message));
        }
        corrections += 1;
        let refusals = end.calls.into_iter().map(|call| Message::Tool {
            call_id: call.id,
            parts: vec![Part::text("This call was not run.")],
            is_error: true,
        });
        input = refusals.chain([Message::user(format!("That was not accepted: {fault}. Answer again."))]).collect();
    }
}
