//! One run: prompting the agent, and answering its model calls until it is done.

use std::time::Duration;

use axum::response::IntoResponse;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::dialect::{self, Answer, Call, Dialect};
use super::exchange::{self, Incoming};
use super::request::{self, ClientNames};
use super::stash::{self, Prompt, VOID};
use super::{Process, Relayed, Spot};
use crate::failure::{Code, Failure};
use crate::runner::agents::End;
use crate::runner::agents::asking::check_arguments;
use crate::runner::agents::piped::unwritable;
use crate::runner::reply::Reply;
use crate::runner::uplink::ModelCall;
use crate::turn::{Message, Settings, StopReason, ToolCall, Usage};

/// How many messages in a row may have only calls that are refused.
const MAX_REFUSALS: usize = 20;
/// How long a halted agent has to make its next model call, which ends its turn cleanly, before it is cancelled.
const GRACE: Duration = Duration::from_millis(100);

struct Turn<'a> {
    driver: &'a Relayed,
    settings: &'a Settings,
    reply: &'a mut Reply,
    /// The ids of the agent's own calls that have no result yet.
    running: Vec<String>,
    /// The calls of the client's tools.
    calls: Vec<ToolCall>,
    /// How the last model call ended. The agent gets the chance to mend a refused one, as by compacting.
    last: Option<Result<StopReason, Failure>>,
    /// Whether the model is asked no more in this run.
    is_over: bool,
    /// How many of the last messages had only refused calls. The agent takes each for the end of its turn.
    refusals: usize,
}

/// The outer failure is the agent's, the inner one the provider's. With the end comes whether the agent's transcript
/// is exactly what was reported.
pub async fn run(
    driver: &Relayed,
    process: &mut Process,
    spot: &mut Spot,
    mut prompt: Prompt,
    settings: &Settings,
    reply: &mut Reply,
) -> Result<Result<(End, bool), Failure>, Failure> {
    let Process { piped, host, calls: incoming, .. } = process;
    while incoming.try_recv().is_ok() {}
    let (halt, cancel, session) = (reply.halt(), CancellationToken::new(), spot.session.clone());
    let (running, calls) = Default::default();
    let mut turn = Turn { driver, settings, reply, running, calls, last: None, is_over: false, refusals: 0 };
    let mut asides = JoinSet::new();
    loop {
        let serve = async {
            loop {
                tokio::select! {
                    biased;
                    Some(used) = asides.join_next() => turn.reply.used(used.unwrap_or_default()).await,
                    Some(incoming) = incoming.recv() => {
                        let body: Value = serde_json::from_slice(&incoming.call.body).unwrap_or_default();
                        let ModelCall { uri, headers, .. } = &incoming.call;
                        let dialect = dialect::of(uri.path()).filter(|_| body.is_object());
                        if let Some(dialect) = dialect {
                            turn.take_results(dialect, &body).await;
                        }
                        let is_main = dialect::streams(uri, &incoming.call.body)
                            && driver.program.is_main(&session, headers, &body);
                        match dialect.filter(|_| is_main) {
                            Some(dialect) => turn.relay(dialect, body, incoming).await,
                            None => {
                                let (uplink, policy) = (driver.berth.uplink.clone(), driver.policy.clone());
                                asides.spawn(exchange::aside(uplink, policy, body, incoming));
                            }
                        }
                    }
                    () = async { halt.cancelled().await; tokio::time::sleep(GRACE).await },
                        if !(cancel.is_cancelled() || turn.is_over && turn.running.is_empty()) => cancel.cancel(),
                    else => std::future::pending().await,
                }
            }
        };
        let prompted = tokio::select! {
            prompted = piped.attend(host.prompt(spot, prompt.earlier.as_deref(), &prompt.said, &cancel)) => prompted,
            never = serve => never,
        };
        while let Some(used) = asides.try_join_next() {
            turn.reply.used(used.unwrap_or_default()).await;
        }
        match (prompted, turn.last.take()) {
            (_, Some(Err(failure))) if !piped.terminal.has_exited() => return Ok(Err(failure)),
            (Err(failure), _) | (_, Some(Err(failure))) => return Err(failure),
            _ if cancel.is_cancelled() => return Ok(Ok((End::new(StopReason::Interrupted), false))),
            (Ok(()), _) if turn.refusals > 0 && !turn.is_over && turn.calls.is_empty() => {
                prompt = Prompt { earlier: None, said: VOID.into() };
            }
            (Ok(()), Some(Ok(reason))) if turn.calls.is_empty() => return Ok(Ok((End::new(reason), true))),
            (Ok(()), Some(Ok(_))) => {
                return Ok(Ok((End { calls: turn.calls, ..End::new(StopReason::ToolCalls) }, true)));
            }
            (Ok(()), None) => {
                let what = format!("{} ended the turn without asking the model.", driver.agent.driver.title());
                return Err(driver.berth.screen.failure(&what));
            }
        }
    }
}

impl Turn<'_> {
    /// Reports the results that a model call has for the running tools.
    async fn take_results(&mut self, dialect: &dyn Dialect, body: &Value) {
        let messages = body[dialect.messages_field()].as_array().map_or(&[][..], Vec::as_slice);
        let results = messages.iter().rev().flat_map(|message| dialect.results(message).into_iter().rev());
        for result in results.take(self.running.len()).collect::<Vec<_>>().into_iter().rev() {
            if let Message::Tool { call_id, is_error, .. } = &result
                // Gemini's API also takes results without ids, in the order of their calls.
                && let Some(at) = self.running.iter().position(|id| call_id.is_empty() || call_id.ends_with(id))
            {
                self.reply.tool_result(&self.running.remove(at), &result.text(), *is_error).await;
            }
        }
    }

    /// Makes one model call for the agent, and answers it with the message as it counts.
    async fn relay(&mut self, dialect: &dyn Dialect, mut body: Value, incoming: Incoming) {
        let Incoming { mut call, caller } = incoming;
        self.running.clear();
        if self.reply.halt().is_cancelled() && !self.is_over {
            self.interrupt();
        }
        if self.is_over || !self.calls.is_empty() {
            self.is_over = true;
            return drop(caller.send(Ok(dialect.says(VOID, &[], Usage::default()))));
        }
        let names = request::apply(dialect, &mut body, &self.driver.policy, self.settings);
        call.body = body.to_string().into();
        let preferred = request::insist(dialect, &mut body, self.settings, &names)
            .then(|| ModelCall { body: body.to_string().into(), ..call.clone() });
        drop(body);

        self.reply.next_message();
        let (mut answer, halt, uplink) = (Answer::default(), self.reply.halt(), &self.driver.berth.uplink);
        let asking = exchange::ask(uplink, dialect, &call, preferred.as_ref(), &mut answer, Some(self.reply));
        let asked = halt.run_until_cancelled(asking).await;
        let usage = answer.counts.usage(dialect.protocol());
        self.reply.used(usage).await;
        let events = match asked.filter(|_| !halt.is_cancelled()) {
            Some(Ok(())) => self.deliver(dialect, answer, &names).await,
            Some(Err(refused)) if refused.is_mendable() => {
                self.last = Some(Err(refused.failure()));
                return drop(caller.send(Err(refused.into_response())));
            }
            Some(Err(refused)) => Err(refused.failure()),
            None => {
                self.interrupt();
                Ok(dialect.says(or_void(self.reply.message()), &[], usage))
            }
        };
        let _ = caller.send(Ok(events.unwrap_or_else(|failure| {
            (self.last, self.is_over) = (Some(Err(failure)), true);
            dialect.says(VOID, &[], usage)
        })));
    }

    /// Calls that the client has not seen are forgotten.
    fn interrupt(&mut self) {
        (self.last, self.is_over) = (Some(Ok(StopReason::Interrupted)), true);
        self.calls.clear();
    }

    /// The events that the agent gets for a whole message: only its own calls, and only those that may run.
    async fn deliver(&mut self, dialect: &dyn Dialect, answer: Answer, names: &ClientNames) -> Result<String, Failure> {
        let (stop, usage) = (answer.stop.unwrap_or(StopReason::EndTurn), answer.counts.usage(dialect.protocol()));
        let (text, count) = (self.reply.message().to_owned(), answer.calls.len());
        self.last = Some(Ok(stop));
        if stop != StopReason::EndTurn || (count == 0 && text.trim().is_empty()) {
            // The agent would take such a message for an error, and ask again.
            self.is_over = true;
            return Ok(dialect.says(or_void(&text), &[], usage));
        }
        // After a compaction OpenCode would ask the model to go on from its final answer.
        self.is_over |= count == 0;
        let (theirs, own): (Vec<_>, Vec<_>) = answer.calls.into_iter().partition(|call| names.contains_key(&call.name));
        for call in theirs.into_iter().take(if self.settings.single_call { 1 } else { usize::MAX }) {
            let id = format!("call_{}", uuid::Uuid::new_v4().simple());
            self.calls.push(ToolCall { id, name: names[&call.name].clone(), own: false, ..call.to_neutral() });
        }
        check_arguments(&self.calls)?;

        let (mut allowed, mut refused, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for call in own {
            self.reply.tool_call(&call.id, &call.name, call.input()).await;
            match self.weigh(&call).await {
                Ok(()) => allowed.push(call),
                Err(reason) => {
                    self.reply.tool_result(&call.id, &reason, true).await;
                    results.push(stash::result(&call.id, &reason, true));
                    refused.push(call.to_neutral());
                }
            }
        }
        self.running = allowed.iter().map(|call| call.id.clone()).collect();
        self.refusals = if allowed.is_empty() && !refused.is_empty() { self.refusals + 1 } else { 0 };
        if self.refusals > MAX_REFUSALS {
            let message = format!("The model made {MAX_REFUSALS} calls in a row of tools that it may not use.");
            return Err(Failure::new(Code::AgentFailed, message));
        }
        if allowed.len() == count && !answer.is_amended {
            return Ok(answer.events);
        }
        if refused.is_empty() {
            return Ok(dialect.says(or_void(&text), &allowed, usage));
        }
        results.insert(0, Message::Assistant { text, calls: refused });
        Ok(dialect.says(&stash::keep(&stash::mend(results)).map_err(unwritable)?, &allowed, usage))
    }

    /// The error is what the model is told.
    async fn weigh(&mut self, call: &Call) -> Result<(), String> {
        if !self.driver.policy.permits(&call.name) {
            return Err(format!("There is no tool {} in this session.", call.name));
        }
        self.driver.berth.approvals.ask(&call.name, call.input()).await
    }
}

fn or_void(text: &str) -> &str {
    if text.trim().is_empty() { VOID } else { text }
}
