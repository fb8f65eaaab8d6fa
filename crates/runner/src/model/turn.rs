//! Handles the main conversation's model calls during one run of an agent, and decides what the agent gets for each.
//!
//! If the agent can act on everything in a message, it gets the message unchanged. Otherwise it gets the text, a
//! placeholder token for the original message, and only the tool calls that it should run.
//!
//! The agent never sees the client's tools. A message that calls one ends the agent's turn, and the results arrive with
//! its next prompt.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use moorage_protocol::catalog::Protocol;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Effort, Settings, StopReason, ToolCall};

use super::answer::Call;
use super::client::ModelClient;
use super::dialect::values::{into_list, list, remove};
use super::dialect::{Dialect, system_prompt_len};
use super::endpoint::{AgentCall, AgentResponse, CallKind, Responder, parse_object};
use super::error::ProviderError;
use super::exchange::Exchange;
use super::placeholders::{self, CallHandler, Name, Placeholder, Step, StepCall, TOKEN_START, VOID};
use crate::home::unwritable;
use crate::reply::ReplyWriter;
use crate::run::{End, RunInput};

/// The client's calls go into the turn's result, which must fit one line of the journal.
const MAX_ARGUMENT_BYTES: usize = 1 << 20;
/// The limit on consecutive model messages in which every tool call is refused.
const MAX_REFUSED_MESSAGES: usize = 20;
const MAX_CUT_CALLS: usize = 2;
const CALL_WAS_CUT: &str = "The limit on your output cut off your tool call, so it did not run. Do the same in smaller \
                            pieces.";
/// A dying agent closes its sockets before its exit is reported, so a closed connection waits this long for that
/// report.
const EXIT_REPORT_DELAY: Duration = Duration::from_secs(1);

pub struct ModelTurn<'a> {
    client: &'a ModelClient,
    settings: &'a Settings,
    is_correction: bool,
    /// The reasoning effort to set on each call. None if the agent sets it itself.
    effort: Option<Effort>,
    pub reply: &'a mut ReplyWriter,
    /// The ids of the agent's own calls that have no result yet.
    pub running: Vec<String>,
    /// The calls that the client is to run.
    client_calls: Vec<ToolCall>,
    /// How the last model call ended. None before the first.
    ending: Option<Result<StopReason, Failure>>,
    /// Whether this run has finished calling the model. Any further call from the agent gets an empty message.
    pub is_over: bool,
    pub last_exchange: Option<LastExchange>,
}

/// The response to an agent's call, ready to be sent.
pub struct Delivery {
    responder: Responder,
    response: AgentResponse,
    /// Whether this is the model's final message, with no tool calls for the agent to run.
    pub ends_turn: bool,
}

/// The agent's last main call and the answer to it. Together they contain the whole conversation.
pub struct LastExchange {
    dialect: &'static dyn Dialect,
    body: Bytes,
    steps: Vec<Step>,
}

/// What to do with a complete message from the model.
enum NextAction {
    /// The agent gets it unchanged.
    Replay,
    /// The agent gets the exchange's steps as a token, and these calls.
    Substitute(Vec<Call>),
    /// The message has nothing for the agent or the client to act on, so the model is called again.
    AskAgain,
}

impl Delivery {
    pub fn send(self) {
        // If the agent has disconnected, its driver notices that.
        let _ = self.responder.send(self.response);
    }
}

impl<'a> ModelTurn<'a> {
    pub fn new(
        client: &'a ModelClient,
        input: &'a RunInput,
        effort: Option<Effort>,
        reply: &'a mut ReplyWriter,
    ) -> Self {
        Self {
            client,
            settings: &input.settings,
            is_correction: input.is_correction,
            effort,
            reply,
            running: Vec::new(),
            client_calls: Vec::new(),
            ending: None,
            is_over: false,
            last_exchange: None,
        }
    }

    /// Reports the results of the running tools, by finding them in the agent's next model call. `shown` takes out of a
    /// result what the agent has added to it.
    pub async fn report_results(&mut self, call: &AgentCall, shown: fn(&str) -> &str) {
        let Some(dialect) = call.dialect else { return };
        let messages = list(&call.body[dialect.messages_field()]).iter().rev();
        let results = messages.flat_map(|message| dialect.results(message).into_iter().rev());
        let awaited = results.filter(|result| self.running.iter().any(|id| result.answers(id)));
        let mut results: Vec<_> = awaited.take(self.running.len()).collect();
        results.reverse();
        for result in results {
            if let Some(at) = self.running.iter().position(|id| result.answers(id)) {
                self.reply.tool_result(&self.running.remove(at), shown(&result.text), result.is_error).await;
            }
        }
    }

    /// Makes a main call for the agent. It must be one that [streams](AgentCall::streams).
    pub async fn serve(&mut self, call: AgentCall) -> Delivery {
        let AgentCall { request, body, dialect, mut responder } = call;
        let Some(dialect) = dialect else {
            let error = ProviderError::local(Failure::internal("a main call has no dialect"));
            return Delivery { responder, response: AgentResponse::Error(error), ends_turn: false };
        };
        *self.client.last_main_call.lock() = request.body.clone();
        let mut exchange = Exchange::new(self.client, dialect, request, body, CallKind::Main, true);
        exchange.effort = self.effort;
        exchange.sampling = self.settings.sampling;
        // With Anthropic, changing `tool_choice` invalidates the cache for all messages. So the model first gets only
        // an instruction, and the choice is forced only in a correction.
        if self.is_correction || dialect.protocol() != Protocol::Anthropic {
            exchange.forced_choice = self.settings.tool_choice.clone();
        }
        self.running.clear();
        if self.reply.halt().is_cancelled() && !self.is_over {
            self.close(Ok(StopReason::Interrupted));
        }
        self.is_over |= !self.client_calls.is_empty();
        let response = if self.is_over {
            AgentResponse::Events(exchange.stream_of(VOID, &[]))
        } else {
            self.reply.next_message();
            let hung_up = async {
                responder.closed().await;
                tokio::time::sleep(EXIT_REPORT_DELAY).await;
            };
            tokio::select! {
                response = self.ask_model(&mut exchange) => response,
                () = hung_up => {
                    self.close(Err(Failure::new(Code::AgentFailed, "The agent hung up in the middle of a model call.")));
                    AgentResponse::Events(String::new())
                }
            }
        };
        self.reply.used(exchange.take_usage()).await;
        let is_answered = matches!(self.ending, Some(Ok(StopReason::EndTurn)));
        let ends_turn = is_answered && self.running.is_empty() && !exchange.steps.is_empty();
        self.last_exchange = Some(LastExchange { dialect, body: exchange.request.body, steps: exchange.steps });
        Delivery { responder, response, ends_turn }
    }

    /// How the run has ended, once the agent has ended its turn. None if the model was never asked.
    pub fn end(&mut self) -> Option<End> {
        let calls = std::mem::take(&mut self.client_calls);
        Some(match self.ending.take()? {
            Ok(reason) if calls.is_empty() => End::new(reason),
            Ok(_) => End { calls, ..End::new(StopReason::ToolCalls) },
            Err(failure) => End::failed(failure),
        })
    }

    /// Ends the run. Calls that the client has not been told of are forgotten.
    fn close(&mut self, ending: Result<StopReason, Failure>) {
        self.ending = Some(ending);
        self.is_over = true;
        self.client_calls.clear();
    }

    /// Asks the model until there is something to give the agent.
    async fn ask_model(&mut self, exchange: &mut Exchange<'_>) -> AgentResponse {
        let halt = self.reply.halt();
        let mut texts = Vec::new();
        let own_calls = loop {
            let ask = async {
                take_steering(self.client, exchange).await;
                exchange.ask(Some(self.reply)).await
            };
            let asked = halt.run_until_cancelled(ask).await;
            texts.push(self.reply.message().to_owned());
            let action = match asked.filter(|_| !halt.is_cancelled()) {
                Some(Ok(())) => self.handle_answer(exchange).await,
                Some(Err(error)) if error.agent_may_recover() && exchange.steps.is_empty() => {
                    self.ending = Some(Err(error.failure()));
                    return AgentResponse::Error(error);
                }
                Some(Err(error)) => Err(error.failure()),
                None => {
                    if !self.reply.is_held() {
                        exchange.keep_partial_answer(self.reply, None);
                    }
                    self.close(Ok(StopReason::Interrupted));
                    break Vec::new();
                }
            };
            match action {
                Ok(NextAction::Replay) => return AgentResponse::Events(exchange.dialect.replay(&exchange.answer)),
                Ok(NextAction::Substitute(calls)) => break calls,
                Ok(NextAction::AskAgain) => self.reply.next_message(),
                Err(failure) => {
                    self.close(Err(failure));
                    break Vec::new();
                }
            }
        };
        // The last step's note asked the model for another message. None followed, so the note is dropped.
        let Some(last) = exchange.steps.last_mut() else { return AgentResponse::Events(exchange.stream_of(VOID, &[])) };
        last.note = None;
        // The text is included so that the agent can display it and count its tokens.
        AgentResponse::Events(match Placeholder::Answer(exchange.steps.clone()).token() {
            Ok(token) => exchange.stream_of(format!("{}\n\n{token}", texts.join("\n\n")).trim_start(), &own_calls),
            Err(error) => {
                self.running.clear();
                self.close(Err(unwritable(error)));
                exchange.stream_of(VOID, &[])
            }
        })
    }

    /// Adds the exchange's answer to its steps, and decides who runs each of its tool calls.
    async fn handle_answer(&mut self, exchange: &mut Exchange<'_>) -> Result<NextAction, Failure> {
        let calls = exchange.answer.calls.clone();
        let stop = match exchange.answer.stop.unwrap_or(StopReason::EndTurn) {
            // The agent must remember only as much of its answer as the client has.
            StopReason::EndTurn if calls.is_empty() && self.reply.is_full() => StopReason::MaxTokens,
            stop => stop,
        };
        self.ending = Some(Ok(stop));
        if stop == StopReason::MaxTokens && !calls.is_empty() && exchange.steps.len() < MAX_CUT_CALLS {
            exchange.keep_partial_answer(self.reply, None);
            exchange.steps.push(Step { note: Some(CALL_WAS_CUT.into()), ..Step::default() });
            return Ok(NextAction::AskAgain);
        }
        // An agent would treat a truncated, refused or empty answer as an error, and call the model again.
        if stop != StopReason::EndTurn || (calls.is_empty() && exchange.answer_text(self.reply).trim().is_empty()) {
            exchange.keep_partial_answer(self.reply, None);
            self.is_over = true;
            return Ok(NextAction::Substitute(Vec::new()));
        }

        self.reply.used(exchange.take_usage()).await;
        let mut step = Step { messages: exchange.dialect.answer_messages(&exchange.answer), ..Step::default() };
        let mut own_calls = Vec::new();
        for call in &calls {
            let for_client = exchange.client_tools().for_client(call);
            let handler = match for_client {
                Some(for_client) => self.offer_to_client(for_client),
                None => self.offer_to_agent(call).await,
            };
            if matches!(handler, CallHandler::Agent) {
                own_calls.push(call.clone());
            }
            step.calls.push(StepCall { call: call.to_tool_call(), handler });
        }
        if self.client_calls.iter().map(|call| call.arguments.len()).sum::<usize>() > MAX_ARGUMENT_BYTES {
            return Err(Failure::new(Code::OutputTooLarge, "The arguments of the model's tool calls exceed 1 MiB."));
        }
        exchange.steps.push(step);
        self.client.context.approvals.expect_calls(own_calls.iter().map(Call::to_tool_call).collect());
        self.running = own_calls.iter().map(|call| call.id.clone()).collect();

        let is_unchanged = exchange.steps.len() == 1 && own_calls.len() == calls.len() && !exchange.answer.is_amended;
        if is_unchanged && !self.reply.message().contains(TOKEN_START) {
            Ok(NextAction::Replay)
        } else if calls.is_empty() || !own_calls.is_empty() || !self.client_calls.is_empty() {
            Ok(NextAction::Substitute(own_calls))
        } else if exchange.steps.len() < MAX_REFUSED_MESSAGES {
            if exchange.steps.len() > 1 {
                exchange.withdraw_tools(self.settings);
            }
            Ok(NextAction::AskAgain)
        } else {
            let message = format!("The model made {MAX_REFUSED_MESSAGES} calls in a row of tools that it may not use.");
            Err(Failure::new(Code::AgentFailed, message))
        }
    }

    fn offer_to_client(&mut self, mut call: ToolCall) -> CallHandler {
        if !self.settings.offers(&call.name) {
            return CallHandler::Refused(format!("The tool {} cannot be called now.", call.name));
        }
        if self.settings.single_call && !self.client_calls.is_empty() {
            return CallHandler::Refused("This call did not run. Make one call at a time.".into());
        }
        call.id = self.settings.call_id.clone().unwrap_or(call.id);
        let handler = CallHandler::Client(call.id.clone());
        self.client_calls.push(call);
        handler
    }

    async fn offer_to_agent(&mut self, call: &Call) -> CallHandler {
        self.reply.tool_call(&call.id, &call.name, call.input()).await;
        let allowed = match &self.client.policy {
            None => Ok(()),
            Some(policy) if policy.permits(&call.name) => {
                self.client.context.approvals.ask(Some(&call.id), &call.name, call.input()).await
            }
            Some(_) => Err(format!("There is no tool {} in this session.", call.name)),
        };
        match allowed {
            Ok(()) => CallHandler::Agent,
            Err(reason) => {
                self.reply.tool_result(&call.id, &reason, true).await;
                CallHandler::Refused(reason)
            }
        }
    }
}

/// Adds the messages that have come for the turn. As steps, they reach the agent's transcript within the answer's token,
/// so every later call has them in the same place.
async fn take_steering(client: &ModelClient, exchange: &mut Exchange<'_>) {
    let (ids, messages): (Vec<_>, Vec<_>) =
        client.context.steering.take().into_iter().map(|it| (it.id, it.messages)).unzip();
    if !ids.is_empty() {
        exchange.steps.push(Step { steering: messages.into_iter().flatten().collect(), ..Step::default() });
        client.context.journal.report_messages(ids).await;
    }
}

impl LastExchange {
    /// Stores the conversation, so that a new session of the agent can continue it with its reasoning and prompt cache
    /// intact.
    pub fn save(self) -> io::Result<Name> {
        let dialect = self.dialect;
        let mut messages = into_list(parse_object(&self.body)[dialect.messages_field()].take());
        messages.drain(..system_prompt_len(&messages));
        if !self.steps.is_empty() {
            messages.extend(dialect.assistant_messages(&Placeholder::Answer(self.steps).token()?, &[]));
        }
        // A call may have only a few cache marks, and the agent sets its own.
        let contents = messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut());
        contents.flatten().for_each(|block| _ = remove(block, "cache_control"));
        let names = messages.iter().map(placeholders::store).collect::<io::Result<_>>()?;
        placeholders::store(&Placeholder::Context(names))
    }
}
