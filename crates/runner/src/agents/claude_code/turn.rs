//! One run of the CLI, from a prompt to the end of its reply.

use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Effort, StopReason};
use tokio::time::{sleep, timeout};

use super::ClaudeCode;
use super::launch::{self, Process, Stage, Submitted};
use super::prompts::PromptHandoff;
use super::server::{Report, Signal, ToolResult};
use super::turn_end::HeldMessage;
use crate::model::{ModelTurn, Prompt};
use crate::reply::{ReplyWriter, clip};
use crate::run::{End, RunInput};

const TRANSCRIPT_LIMIT: Duration = Duration::from_secs(5);
/// The mod reports a dialog before the CLI draws it, so the runner waits this long before it reads the screen.
const DIALOG_DRAW_DELAY: Duration = Duration::from_millis(200);
/// The model that the CLI uses if none is given. A mod cannot ask for "the default", so it must name the model.
const DEFAULT_MODEL: &str = "opus";

/// Returns how the run ended, and the id of the transcript's last record. The id is none if the run returned before the
/// CLI closed its turn.
pub async fn run(
    driver: &mut ClaudeCode,
    process: &mut Process,
    prompt: Prompt,
    input: &RunInput,
    reply: &mut ReplyWriter,
) -> Result<(End, Option<String>), Failure> {
    let typed = driver.typed.take();
    let ClaudeCode { context, client, turn_end, .. } = driver;
    while let Ok(signal) = process.signals.try_recv() {
        if matches!(signal, Signal::Report(Report::Dialog)) {
            return Err(launch::in_dialog(context));
        }
    }
    let mut handoff = PromptHandoff {
        text: Some(prompt.into_text()),
        model: input.settings.model.clone().or_else(|| process.model.is_some().then(|| DEFAULT_MODEL.to_owned())),
        effort: input.settings.effort.map(level),
        is_warm_up: process.stage == Stage::WarmUp,
        allows_tools: context.approvals.allows_all(),
    };
    let Submitted { has_handoff, marker } = process.submit(typed.as_deref(), &handoff).await?;
    if has_handoff {
        handoff.text = None;
    }

    let halt = reply.halt();
    let mut turn = ModelTurn::new(client, input, None, reply);
    let died = async |process: &Process| {
        context.screen.failure(&format!("Claude Code ended in the turn: {}.", process.terminal.exited().await.reason))
    };
    let prompt_timeout = process.prompt_timeout();
    let (mut is_taken, mut has_called, mut in_tool, mut escaped) = (has_handoff, false, false, false);
    let (mut held, mut cli_error, mut calls) = (None, None, Vec::new());
    let row = loop {
        if typed.is_some() && is_taken {
            process.open_keyboard();
        }
        let signal = tokio::select! {
            biased;
            Some(signal) = process.signals.recv() => signal,
            _ = process.terminal.exited() => return Err(died(process).await),
            // ESC is sent only while a tool runs. At other times it would put the prompt back in the CLI's input box,
            // so the turn is stopped at the next model call instead.
            () = halt.cancelled(), if in_tool && !escaped && !turn.running.is_empty() => {
                escaped = true;
                process.escape().await;
                continue;
            }
            () = sleep(prompt_timeout), if !is_taken => {
                return Err(context.screen.failure("Claude Code did not take the prompt."));
            }
        };
        is_taken |= matches!(signal, Signal::Handoff(_));
        match signal {
            Signal::AuxiliaryCall => {}
            Signal::Handoff(asker) => {
                process.has_asked = true;
                let _ = asker.send(PromptHandoff { text: handoff.text.take(), ..handoff.clone() });
            }
            Signal::Call(call) => {
                let is_in_call =
                    |marker: &String| memchr::memmem::find(&call.request.body, marker.as_bytes()).is_some();
                if !has_called && (!is_taken || marker.as_ref().is_some_and(is_in_call)) {
                    return Err(context.screen.failure("Claude Code did not run the mod that gives it the prompt."));
                }
                has_called = true;
                in_tool = false;
                turn.report_results(&call, without_reminders).await;
                let delivery = tokio::select! {
                    delivery = turn.serve(*call) => delivery,
                    _ = process.terminal.exited() => return Err(died(process).await),
                };
                turn.running.clone_into(&mut calls);
                // The run can return before the CLI closes its turn only if nothing can follow. A reply that awaits
                // validation may need a correction.
                if !turn_end.expects_stop() || !delivery.ends_turn || turn.reply.is_held() {
                    delivery.send();
                    continue;
                }
                held = Some(HeldMessage(Some(delivery)));
                if !process.transcript.has_appeared()
                    && let Some(delivery) = held.as_mut().and_then(|held| held.0.take())
                {
                    delivery.send();
                }
                break None;
            }
            Signal::ToolCheck(name) => {
                in_tool = true;
                turn_end.note_tool(&name);
            }
            Signal::Used(usage) => turn.reply.used(usage).await,
            Signal::Report(Report::Tools { started, results }) => {
                in_tool |= started.iter().any(|id| calls.contains(id));
                for ToolResult { id, text, is_error } in results {
                    if let Some(at) = turn.running.iter().position(|running| *running == id) {
                        turn.running.remove(at);
                        turn.reply.tool_result(&id, &text, is_error).await;
                    }
                }
            }
            Signal::Report(Report::System(notice)) => turn.reply.push(notice.into()).await,
            Signal::Report(Report::Dialog) => {
                sleep(DIALOG_DRAW_DELAY).await;
                return Err(launch::in_dialog(context));
            }
            Signal::Report(Report::Complete { row, error }) => {
                cli_error = error;
                break row;
            }
        }
    };

    let end = match (turn.end(), cli_error) {
        _ if escaped => End::new(StopReason::Interrupted),
        // The provider's error is more informative than the CLI's description of it.
        (Some(end), _) if end.failure.is_some() => end,
        (_, Some(cli_error)) => End::failed(gave_up(&cli_error)),
        (Some(end), None) => end,
        // A command such as /compact has no main call.
        (None, None) if typed.is_some_and(|text| text.starts_with('/')) => End::new(StopReason::EndTurn),
        (None, None) => return Err(context.screen.failure("Claude Code ended the turn without asking the model.")),
    };
    let has_answer = has_called && !matches!(end.reason, StopReason::Interrupted | StopReason::Failed);
    if has_answer && timeout(TRANSCRIPT_LIMIT, process.transcript.appears()).await.is_err() {
        let message = "Claude Code ended its turn, but its transcript never appeared. Check the session's disk and \
                       the profile's `env`.";
        return Err(Failure::new(Code::TranscriptMissing, message));
    }
    turn_end.pending = held;
    Ok((end, row))
}

/// For some models the CLI appends its reminders to a tool's result. The mod has already reported any result that has
/// this tag in its own text.
fn without_reminders(result: &str) -> &str {
    result.split_once("<system-reminder>").map_or(result, |(own, _)| own.trim_end())
}

/// Describes an error that came from the CLI itself and not from the provider.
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
