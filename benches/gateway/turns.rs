//! Turns of the real Claude Code with an instant model, interleaved with the bare CLI's. Each ends when its caller has
//! the reply's last byte.

use std::io::Cursor;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::agent::PIPES;
use crate::bare::{self, Switches};
use crate::figures::{RUNNER, Times, cpu, has_argument, memory, rest, target};
use crate::processes;
use crate::support::{Conversation, Gateway, Model, Reply};

const IMAGES: usize = 8;
/// The CLI closes a turn and writes its transcript within this time after the reply.
const PAUSE_MS: u64 = 160;

enum Caller {
    Pty(bare::Pty),
    Pipes(bare::Pipes),
    Client(Conversation),
}

/// One way to run a conversation.
struct Side {
    name: &'static str,
    caller: Caller,
    /// The processes whose CPU time is reported, by their role.
    processes: Vec<(&'static str, Vec<i32>)>,
    turns: usize,
}

/// The times of one side's turns in one row.
#[derive(Default)]
struct Samples {
    whole: Times,
    until_first_call: Times,
    between_calls: Times,
    after_last_call: Times,
    /// Only the bare CLI on pipes has such a line.
    until_result_line: Option<Times>,
    cpu: [Times; 3],
}

impl Side {
    fn bare(name: &'static str, caller: Caller) -> Self {
        let pid = match &caller {
            Caller::Pty(cli) => cli.child.id(),
            Caller::Pipes(cli) => cli.child.id(),
            Caller::Client(_) => None,
        };
        Self { name, caller, processes: vec![("CLI", vec![pid.unwrap() as i32])], turns: 0 }
    }

    async fn through(name: &'static str, gateway: &Gateway, profile: &str) -> Self {
        let mut chat = gateway.conversation(profile);
        let inside = processes::inside(gateway.data_dir(), &chat.say("hello").await.session());
        let with = |part: &str| Vec::from_iter(inside.iter().copied().filter(|&pid| has_argument(pid, part)));
        let (cli, runner) = (with("\0--plugin-dir="), with(RUNNER));
        assert_eq!((cli.len(), runner.len()), (1, 2), "the CLI, the runner and its init");
        let processes = vec![("CLI", cli), ("runner", runner), ("gateway", vec![gateway.pid() as i32])];
        Self { name, caller: Caller::Client(chat), processes, turns: 0 }
    }

    fn cpu(&self) -> Vec<Duration> {
        self.processes.iter().map(|(_, pids)| pids.iter().map(cpu).sum()).collect()
    }

    /// Queues the model's replies for a turn, and returns its prompt.
    fn script(&mut self, model: &Model, commands: &[&str], answer: &str) -> String {
        self.turns += 1;
        let text = format!("turn {}.", self.turns);
        model.push(commands.iter().map(|command| Reply::bash(*command)));
        model.push(Reply::says(format!("{answer}You said: {text}")));
        text
    }

    /// Returns when the turn began and when it ended.
    async fn turn(&mut self, model: &Model, commands: usize) -> (Instant, Instant) {
        let text = self.script(model, &vec!["true"; commands], "");
        let mut started = Instant::now();
        match &mut self.caller {
            Caller::Pty(cli) => cli.turn(&text).await,
            Caller::Pipes(cli) => cli.turn(&text).await,
            Caller::Client(chat) => {
                // The client's own work on its history is no part of the turn.
                let request = chat.ask(text).unchecked();
                let request =
                    request.bytes(json!({"model": chat.fields["model"], "messages": chat.messages}).to_string());
                started = Instant::now();
                chat.keep(&request.await.ok());
            }
        }
        (started, Instant::now())
    }

    async fn sample(&mut self, model: &Model, commands: usize, samples: &mut Samples) {
        let (calls_before, cpu_before) = (model.calls().len(), self.cpu());
        let (started, ended) = self.turn(model, commands).await;
        if let Caller::Pipes(cli) = &mut self.caller {
            cli.result().await;
            samples.until_result_line.get_or_insert_default().add(started.elapsed());
        }
        rest(PAUSE_MS).await;
        for ((times, before), after) in samples.cpu.iter_mut().zip(cpu_before).zip(self.cpu()) {
            times.add(after.saturating_sub(before));
        }
        let calls = model.calls().split_off(calls_before);
        assert_eq!(calls.len(), commands + 1, "the model's calls in a turn of {}", self.name);
        samples.whole.add(ended - started);
        samples.until_first_call.add(calls[0].arrived - started);
        samples.between_calls.add(calls[commands].arrived - calls[0].arrived);
        samples.after_last_call.add(ended - calls[commands].arrived);
    }

    /// Adds about 18,000 tokens: an image from the user, the output of two commands and a long answer.
    async fn grow(&mut self, model: &Model, png: &[u8]) {
        let command = "yes 'A line of a file that the agent has read.' | head -c 28000";
        let text = self.script(model, &[command; 2], &"A paragraph of what the agent has found.\n\n".repeat(180));
        match &mut self.caller {
            Caller::Pty(cli) => cli.turn_with_image(&text, png).await,
            Caller::Pipes(cli) => cli.turn_with_image(&text, png).await,
            Caller::Client(chat) => {
                let image = json!({"url": format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))});
                let parts = [json!({"type": "image_url", "image_url": image}), json!({"type": "text", "text": text})];
                chat.say(Value::from_iter(parts)).await;
            }
        }
        rest(PAUSE_MS).await;
    }

    fn show(&self, samples: &Samples) {
        samples.whole.show(&format!("  {}", self.name));
        let [first, between, last] =
            [&samples.until_first_call, &samples.between_calls, &samples.after_last_call].map(Times::median);
        let roles = self.processes.iter().zip(&samples.cpu);
        let cpu = Vec::from_iter(roles.map(|((role, _), times)| format!("{role} {:.1}", times.median()))).join(", ");
        println!("    to the first call {first:.1}, to the last {between:.1}, to the end {last:.1}; CPU: {cpu}");
    }
}

/// Pairs of a bare CLI and the gateway: in a PTY, and on pipes.
async fn sides(gateway: &Gateway) -> Vec<Side> {
    let model = &gateway.model;
    vec![
        Side::bare("bare CLI, PTY", Caller::Pty(bare::Pty::start(model).await)),
        Side::through("gateway, PTY", gateway, "claude-code").await,
        Side::bare("bare CLI, pipes", Caller::Pipes(bare::Pipes::start(model, Switches::Gateway))),
        Side::through("gateway, pipes", gateway, "pipes").await,
    ]
}

/// Each round has one turn of each side, and begins with another side than the round before.
async fn row(
    title: &str,
    sides: &mut [Side],
    model: &Model,
    commands: usize,
    rounds: usize,
    limit: f64,
) -> Vec<Samples> {
    let mut samples = Vec::from_iter(sides.iter().map(|_| Samples::default()));
    for round in 0..rounds {
        for step in 0..sides.len() {
            let at = (round + step) % sides.len();
            sides[at].sample(model, commands, &mut samples[at]).await;
        }
    }
    println!("{title}");
    sides.iter().zip(&samples).for_each(|(side, samples)| side.show(samples));
    target("share of the bare CLI's time, PTY", samples[1].whole.ratio(&samples[0].whole), limit);
    target("share of the bare CLI's time, pipes", samples[3].whole.ratio(&samples[2].whole), limit);
    samples
}

fn against_default_switches(samples: &[Samples]) {
    let (gateway, bare) = (&samples[3].whole, &samples[4]);
    target("share of its time with default switches", gateway.ratio(&bare.whole), 0.9);
    let closed = bare.until_result_line.as_ref().unwrap();
    println!("  to that CLI's `result` line, {:.1} ms, the share is {:.2}", closed.median(), gateway.ratio(closed));
}

/// A process's first turns and its first command load code, and are not timed.
async fn warm_up(sides: &mut [Side], model: &Model) {
    for side in sides {
        for commands in [0, 1, 1] {
            side.turn(model, commands).await;
            rest(PAUSE_MS).await;
        }
    }
}

pub async fn short_context() {
    let gateway = crate::gateway(PIPES).await;
    let (model, mut sides) = (&gateway.model, sides(&gateway).await);
    sides.push(Side::bare(
        "bare CLI, pipes, default switches",
        Caller::Pipes(bare::Pipes::start(model, Switches::Default)),
    ));
    warm_up(&mut sides, model).await;
    model.skip_checks();
    against_default_switches(&row("a follow-up", &mut sides, model, 0, 25, 1.0).await);
    against_default_switches(&row("a turn with one command", &mut sides, model, 1, 20, 1.1).await);
    without_pauses(&mut sides, model).await;
    against_default_switches(&row("a turn with twenty commands", &mut sides, model, 20, 5, 1.05).await);

    let pty = &sides[1];
    let private = pty.processes[1].1.iter().map(|pid| memory(pid, "RssAnon"));
    target("MB of a runner's and its init's own", private.sum(), 5.0);
    rest(1000).await;
    let before = pty.cpu();
    rest(5000).await;
    let used = Vec::from_iter(pty.cpu().into_iter().zip(before).map(|(after, before)| after.saturating_sub(before)));
    println!("CPU in 5 idle seconds: gateway {:.1?}, runner {:.1?}", used[2], used[1]);
}

/// Such a turn also waits for what the CLI has left to do of the one before.
async fn without_pauses(sides: &mut [Side], model: &Model) {
    let mut times = Vec::from_iter(sides.iter().map(|_| Times::default()));
    for _ in 0..3 {
        for (side, times) in sides.iter_mut().zip(&mut times) {
            side.turn(model, 0).await;
            for _ in 0..7 {
                let (started, ended) = side.turn(model, 0).await;
                times.add(ended - started);
            }
            rest(PAUSE_MS).await;
        }
    }
    println!("a follow-up with no pause");
    for bare in [0, 2] {
        times[bare].show(&format!("  {}", sides[bare].name));
        times[bare + 1].compare(&format!("  {}", sides[bare + 1].name), &times[bare]);
    }
}

pub async fn long_context() {
    let gateway = crate::gateway(PIPES).await;
    let (model, mut sides) = (&gateway.model, sides(&gateway).await);
    warm_up(&mut sides, model).await;
    let images = Vec::from_iter((0..IMAGES).map(|_| noise()));
    for side in &mut sides {
        for png in &images {
            side.grow(model, png).await;
        }
        side.turn(model, 0).await;
        let call = model.last_call();
        println!("{:<44} {} tokens, {} kB", side.name, call.tokens.total, call.body.to_string().len() / 1000);
        assert!(call.tokens.total >= 150_000 && call.blocks("image").len() == IMAGES);
    }
    model.skip_checks();
    row("a follow-up on that context", &mut sides, model, 0, 16, 1.1).await;
}

/// A PNG of the size of a screenshot, 144 kB.
fn noise() -> Vec<u8> {
    let mut png = Cursor::new(Vec::new());
    let image = image::RgbImage::from_fn(240, 200, |_, _| image::Rgb(std::array::from_fn(|_| fastrand::u8(..))));
    image.write_to(&mut png, image::ImageFormat::Png).unwrap();
    png.into_inner()
}
