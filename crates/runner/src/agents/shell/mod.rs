//! The `shell` agent, which runs each message as a command line in one persistent shell.

mod output;

use std::time::Duration;

use async_trait::async_trait;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::place;
use moorage_protocol::turn::{Message, Settings, StopReason};
use moorage_protocol::wire::Agent;
use rustix::process::Signal;
use tokio::time::{Instant, sleep_until, timeout};

use self::output::Output;
use super::{Driver, StartingPoint};
use crate::context::DriverContext;
use crate::reply::ReplyWriter;
use crate::run::{End, RunInput};
use crate::terminal::{Streams, Terminal};

/// Each command is sourced from this file and not typed. A long line, a control character or an unclosed quote
/// therefore cannot confuse the terminal.
const COMMAND_FILE: &str = "/tmp/.moorage-command";
const START: &str = "command -v bash >/dev/null && exec bash --noprofile --norc --noediting +o history -i; exec sh -i";
/// The time between the steps of an interrupt: Ctrl+C, killing the job, killing the shell.
const INTERRUPT_STEP: Duration = Duration::from_millis(500);
/// Programs write a line at a time. Output that comes within this time is one event, unless the command ends first.
const GATHER_TIME: Duration = Duration::from_millis(5);

pub struct Shell {
    agent: Agent,
    context: DriverContext,
    terminal: Option<Terminal>,
}

impl Shell {
    pub fn new(agent: Agent, context: DriverContext) -> Self {
        Self { agent, context, terminal: None }
    }

    fn start(&self) -> anyhow::Result<Terminal> {
        let mut command = tokio::process::Command::new("/bin/sh");
        command.args(["-c", START]).current_dir(place::WORKSPACE);
        let quiet = [("TERM", "dumb"), ("PAGER", "cat"), ("PS1", ""), ("PS2", "")];
        command.envs(crate::environment::variables()).envs(quiet).envs(&self.agent.env);
        Terminal::spawn(command, Streams::Terminal, &self.context)
    }

    /// Runs one command. Returns its exit status, or None if the turn was halted.
    async fn execute(&mut self, command: &str, reply: &mut ReplyWriter) -> anyhow::Result<Option<i32>> {
        std::fs::write(COMMAND_FILE, command.replace("\r\n", "\n") + "\n")?;
        let mut terminal = match self.terminal.take() {
            Some(terminal) if !terminal.has_exited() => terminal,
            _ => self.start()?,
        };
        let mut output = Output::new();
        let mut chunks = terminal.listen();
        self.context.screen.show(format!("$ {}\r\n", command.lines().next().unwrap_or_default()).as_bytes());
        reply.acted = true;
        let line = output.line_that_runs(COMMAND_FILE, terminal.path());
        terminal.press(&line).await;

        let halt = reply.halt();
        let (mut steps, mut next_step) = (0, Instant::now());
        let (mut gathered, mut send_at) = (String::new(), Instant::now());
        let status = loop {
            tokio::select! {
                biased;
                () = async { halt.cancelled().await; sleep_until(next_step).await }, if output.has_begun() => {
                    match steps {
                        0 => terminal.press("\x03").await,
                        1 => terminal.kill_job(),
                        _ => {
                            terminal.kill_job();
                            terminal.signal(Signal::KILL);
                        }
                    }
                    (steps, next_step) = (steps + 1, Instant::now() + INTERRUPT_STEP);
                }
                () = sleep_until(send_at), if !gathered.is_empty() => reply.text(&std::mem::take(&mut gathered)).await,
                Some(chunk) = chunks.recv() => {
                    let (text, status) = output.read(&chunk);
                    if gathered.is_empty() {
                        send_at = Instant::now() + GATHER_TIME;
                    }
                    if !halt.is_cancelled() {
                        gathered += &text;
                    }
                    if let Some(status) = status {
                        break status;
                    }
                }
                exit = terminal.exited() => break exit.code.unwrap_or(128 + exit.signal.unwrap_or(0)),
            }
        };
        reply.text(&gathered).await;
        self.terminal = Some(terminal);
        Ok((!halt.is_cancelled()).then_some(status))
    }
}

#[async_trait]
impl Driver for Shell {
    /// Always succeeds and does nothing. A shell has no context to restore, and the commands in a history must never
    /// run.
    async fn seek(&mut self, _: StartingPoint) -> bool {
        true
    }

    async fn run(&mut self, input: &RunInput, reply: &mut ReplyWriter) -> Result<End, Failure> {
        // Running commands is the shell's only tool.
        if self.agent.allow_tools.as_ref().is_some_and(Vec::is_empty) {
            return Ok(End::new(StopReason::EndTurn));
        }
        reply.next_message();
        for message in input.messages.iter().filter(|message| matches!(message, Message::User { .. })) {
            let command = message.text();
            if let Err(reason) =
                self.context.approvals.ask(None, "shell", serde_json::json!({ "command": command })).await
            {
                if reply.halt().is_cancelled() {
                    return Ok(End::new(StopReason::Interrupted));
                }
                reply.text(&format!("[denied: {reason}]\n")).await;
                continue;
            }
            let status = self.execute(&command, reply).await;
            match status.map_err(cannot_run)? {
                None => return Ok(End::new(StopReason::Interrupted)),
                Some(0) => {}
                Some(status) => {
                    let open_line = !reply.message().is_empty() && !reply.message().ends_with('\n');
                    reply.text(&format!("{}[exit {status}]\n", if open_line { "\n" } else { "" })).await;
                }
            }
        }
        Ok(End::new(StopReason::EndTurn))
    }

    async fn warm(&mut self, _: &Settings) -> Result<(), Failure> {
        if self.terminal.is_none() {
            self.terminal = Some(self.start().map_err(cannot_run)?);
        }
        Ok(())
    }

    /// The shell would run a correction as a command.
    fn takes_corrections(&self) -> bool {
        false
    }

    async fn stop(&mut self) {
        if let Some(terminal) = self.terminal.take() {
            // An interactive shell ignores SIGTERM. On SIGHUP it would hang up its jobs before they got their own
            // SIGTERM.
            terminal.signal(Signal::KILL);
            let _ = timeout(INTERRUPT_STEP, terminal.exited()).await;
        }
    }
}

fn cannot_run(error: anyhow::Error) -> Failure {
    Failure::new(Code::AgentFailed, format!("The shell cannot be run: {error:#}"))
}
