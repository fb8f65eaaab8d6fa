//! One run of `moorage serve`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::{oneshot, watch};

use super::{eventually, within};

/// Dropping it kills it.
pub struct Process(Child);

impl Process {
    /// Gives the address on which it listens, or none if it ended first. Its stderr is added to `log`.
    pub async fn start(mut command: Command, log: watch::Sender<String>) -> (Self, Option<String>) {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let process = Self(child);
        let (ready, address) = oneshot::channel();
        let mut ready = Some(ready);
        std::thread::spawn(move || {
            for line in stderr.split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                log.send_modify(|log| log.extend([&line, "\n"]));
                if let Some((_, rest)) = line.split_once("listening on http://")
                    && let Some(ready) = ready.take()
                {
                    let _ = ready.send(rest.split_whitespace().next().unwrap().to_owned());
                }
            }
        });
        (process, within("the gateway to listen", address).await.ok())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.0), signal).unwrap();
        }
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the gateway to exit", async || self.0.try_wait().unwrap()).await
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
