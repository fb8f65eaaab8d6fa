//! One run of the CLI, from a prompt or the client's results to the end of its reply.

use std::collections::HashSet;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use tokio::time::{sleep, timeout};

use super::epilogue::{Epilogue, LastWord};
use super::exchange::{self, Caller};
use super::launch::{self, PLACEHOLDER, Process, Stage};
use super::message::{Answer, Block};
use super::request::{CONDUIT, Request};
use super::server::{Cue, Report, Signal};
use super::{Place, parts};
use crate::failure::{Code, Failure};
use crate::runner::agents::asking::check_arguments;
use crate::runner::agents::piped::unwritable;
use crate::runner::agents::{Berth, End};
use crate::runner::client_tools::conduit_input;
use crate::runner::reply::{Reply, clip};
use crate::runner::uplink::ModelCall;
use crate::turn::{Effort, Message, Settings, StopReason, ToolCall};

const TRANSCRIPT_LIMIT: Duration = Duration::from_secs(5);
/// The mod hears of a dialog before it is drawn.
const DRAWING: Duration = Duration::from_millis(200);
/// What the CLI takes when it is started with no model. A mod has no name for that choice.
const DEFAULT_MODEL: &str = "opus";
/// A dying CLI closes its sockets before its end is reported.
const DYING: Duration = Duration::from_secs(1);

struct Turn<'a> {
    berth: &'a Berth,
    settings: &'a Settings,
    reply: &'a mut Reply,
    /// What was pasted, until a model call has shown that the mod replaced it.
    placeholder: Option<String>,
    /// The agent's own calls that have no result yet.
    running: HashSet<String>,
    /// The last message's calls of the client's tools, and whether it had own calls beside them.
    calls: Vec<ToolCall>,
    mixed: bool,
    last_word: Option<LastWord>,
    /// How the last model call ended. The CLI gets the chance to mend a refused one, as by compacting.
    last: Result<StopReason, Failure>,
}

/// Gives the end, and the place at which the process then stands. `open` are the calls that it is blocked in.
pub async fn run(
    process: &mut Process,
    epilogue: &mut Epilogue,
    berth: &Berth,
    open: &[String],
    input: Vec<Message>,
    settings: &Settings,
    reply: &mut Reply,
) -> Result<(End, Option<Place>), Failure> {
    let model = settings.model.clone().or_else(|| process.has_model.then(|| DEFAULT_MODEL.to_owned()));
    let (effort, rehearsal) = (settings.effort.map(level), process.stage == Stage::Rehearsing);
    let (mut cue, mut placeholder) = (Cue { text: None, model, effort, rehearsal }, None);
    if open.is_empty() {
        while let Ok(signal) = process.signals.try_recv() {
            if matches!(signal, Signal::Report(Report::Dialog)) {
                return Err(launch::in_dialog(berth));
            }
        }
        cue.text = Some(parts::prompt(input).map_err(unwritable)?);
        let text = placeholder.insert(format!("{PLACEHOLDER}{}", uuid::Uuid::new_v4().simple()));
        if process.submit(text, &cue).await {
            cue.text = None;
        }
    } else {
        for (id, text, is_error) in parts::results(open, input).map_err(unwritable)? {
            process.client_tools.answer(id, text, is_error);
        }
    }
    let halt = reply.halt();
    let (running, calls) = Default::default();
    let last = Ok(StopReason::EndTurn);
    let mut turn = Turn { berth, settings, reply, placeholder, running, calls, mixed: false, last_word: None, last };
    let died = async |process: &Process| {
        berth.screen.failure(&format!("Claude Code ended in the turn: {}.", process.terminal.exited().await.reason))
    };
    let (mut in_tool, mut escaped, mut pending) = (false, false, None);
    let (patience, mut is_taken) = (process.patience(), !open.is_empty());
    let row = loop {
        if !turn.calls.is_empty() && turn.running.is_empty() && !escaped {
            break turn.calls.last().filter(|_| !turn.mixed).map(|call| call.id.clone());
        }
        if let Some(mut last_word) = turn.last_word.take() {
            // A reply that is held may come back at once for correction. After a tool the CLI may have more to ask.
            let is_end = !turn.reply.is_held() && !turn.reply.acted && epilogue.is_silent();
            if !(is_end && process.transcript.has_appeared()) {
                last_word.speak();
            }
            if is_end {
                pending = Some(last_word);
                break None;
            }
        }
        let signal = tokio::select! {
            biased;
            Some(signal) = process.signals.recv() => signal,
            _ = process.terminal.exited() => return Err(died(process).await),
            // With no tool running, a halt is met at the next model call: ESC would put the prompt back in the box.
            () = halt.cancelled(), if in_tool && !escaped && !turn.running.is_empty() => {
                escaped = true;
                process.escape().await;
                continue;
            }
            () = sleep(patience), if !is_taken => {
                return Err(berth.screen.failure("Claude Code did not take the prompt."));
            }
        };
        is_taken |= cue.text.is_none() || matches!(signal, Signal::Cue(_));
        match signal {
            Signal::Aside => {}
            Signal::Cue(asker) => {
                process.has_asked = true;
                let _ = asker.send(Cue { text: cue.text.take(), ..cue.clone() });
            }
            Signal::Call(call, caller) => tokio::select! {
                relayed = turn.relay(*call, caller) => {
                    relayed?;
                    in_tool = false;
                    process.client_tools.expect(turn.calls.iter().map(|call| &call.id));
                }
                _ = process.terminal.exited() => return Err(died(process).await),
            },
            Signal::ToolStart(name) => {
                in_tool = true;
                epilogue.note_tool(&name);
            }
            Signal::Used(usage) => turn.reply.used(usage).await,
            Signal::Report(Report::ToolResult { id, text, is_error }) => {
                if turn.running.remove(&id) {
                    turn.reply.tool_result(&id, &text, is_error).await;
                }
            }
            Signal::Report(Report::System(notice)) => turn.reply.push(notice.into()).await,
            Signal::Report(Report::Dialog) => {
                sleep(DRAWING).await;
                return Err(launch::in_dialog(berth));
            }
            Signal::Report(Report::Complete { error: Some(error), .. }) => {
                return Err(turn.last.err().unwrap_or_else(|| gave_up(&error)));
            }
            Signal::Report(Report::Complete { row, .. }) => break row,
        }
    };

    let session = process.transcript.session.clone();
    if escaped {
        // Calls that the client never saw must not be remembered.
        let place = Place { session, row, open: Vec::new() };
        return Ok((End::new(StopReason::Interrupted), turn.calls.is_empty().then_some(place)));
    }
    if turn.placeholder.is_some() {
        return Err(berth.screen.failure("Claude Code ended the turn without asking the model."));
    }
    let reason = turn.last?;
    if reason != StopReason::Interrupted && timeout(TRANSCRIPT_LIMIT, process.transcript.appears()).await.is_err() {
        let message = "Claude Code ended its turn, but its transcript never appeared. Check the session's disk and \
                       the profile's `env`.";
        return Err(Failure::new(Code::TranscriptMissing, message));
    }
    epilogue.pending = pending;
    let open = turn.calls.iter().map(|call| call.id.clone()).collect();
    Ok((End { calls: turn.calls, ..End::new(reason) }, Some(Place { session, row, open })))
}

impl Turn<'_> {
    /// Makes one model call for the CLI, and answers it with the message as it counts.
    async fn relay(&mut self, mut call: ModelCall, mut caller: Caller) -> Result<(), Failure> {
        let unreadable = |error| Failure::new(Code::AgentFailed, format!("Claude Code's model call is wrong: {error}"));
        let body = std::mem::take(&mut call.body);
        let mut request = Request::parse(&body).map_err(unreadable)?;
        if self.placeholder.take().is_some_and(|placeholder| request.mentions(&placeholder)) {
            return Err(self.berth.screen.failure("Claude Code did not run the mod that gives it the prompt."));
        }
        let client_names = request.apply(self.settings).map_err(unreadable)?;
        call.body = request.to_bytes();
        let forced =
            request.force(self.settings, &client_names).then(|| ModelCall { body: request.to_bytes(), ..call.clone() });

        self.running.clear();
        self.reply.next_message();
        let (mut answer, halt) = (Answer::default(), self.reply.halt());
        let asking =
            exchange::ask(&self.berth.uplink, &call, forced.as_ref(), &mut caller, &mut answer, Some(self.reply));
        let asked = halt.run_until_cancelled(asking).await;
        let asked = asked.filter(|_| !halt.is_cancelled());
        let is_final = matches!(asked, Some(Ok(()))) && answer.is_final();
        self.last = match asked {
            Some(Ok(())) => Ok(answer.conclude()),
            Some(Err(refused)) if refused.is_mendable() && !caller.has_begun() => {
                self.last = Err(refused.failure());
                caller.respond(refused.into_response());
                return Ok(());
            }
            Some(Err(refused)) if refused.status == StatusCode::GONE => {
                sleep(DYING).await;
                return Err(self.berth.screen.failure("Claude Code hung up in the middle of a model call."));
            }
            Some(Err(refused)) => return Err(refused.failure()),
            None => {
                answer.cut_to(self.reply.message(), request.model());
                Ok(StopReason::Interrupted)
            }
        };
        self.reply.used(answer.usage()).await;
        if is_final {
            self.last_word = Some(LastWord::new(caller, answer));
            return Ok(());
        }

        // The agent's own calls go first, or they would wait behind those that the client has yet to answer.
        let (theirs, own): (Vec<_>, Vec<_>) =
            answer.take_calls().into_iter().partition(|block| client_names.contains_key(block.name()));
        self.mixed = !own.is_empty();
        for block in own {
            self.reply.tool_call(block.id(), block.name(), block.input()).await;
            self.running.insert(block.id().to_owned());
            answer.blocks.push(block);
        }
        for block in theirs.into_iter().take(if self.settings.single_call { 1 } else { usize::MAX }) {
            let id = format!("call_{}", uuid::Uuid::new_v4().simple());
            let (name, arguments) = (client_names[block.name()].clone(), block.input());
            self.calls.push(ToolCall {
                id: id.clone(),
                name: name.clone(),
                arguments: arguments.to_string(),
                own: false,
            });
            answer.blocks.push(Block::call(&id, CONDUIT, &conduit_input(&id, &name, arguments)));
            self.last = Ok(StopReason::ToolCalls);
        }
        check_arguments(&self.calls)?;
        caller.finish(answer.to_events());
        Ok(())
    }
}

/// An error of the CLI's own making, with no refusal by the provider behind it.
fn gave_up(error: &str) -> Failure {
    let code = if error.starts_with("Prompt is too long") { Code::ContextLengthExceeded } else { Code::AgentFailed };
    Failure::new(code, format!("Claude Code gave up the turn: {}", clip(error)))
}

fn level(effort: Effort) -> &'static str {
    match effort {
        Effort::None | Effort::Minimal | Effort::Low => "low",
        Effort::Medium => "medium",
        Effort::High => "high",
        Effort::Xhigh => "xhigh",
        Effort::Max => "max",
    }
}
