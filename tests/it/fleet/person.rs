//! A command in a terminal, as a person sees it.

use std::os::fd::{AsFd, OwnedFd};

use pty_process::{Command, Pty, Size};
use rustix::termios::{LocalModes, tcgetattr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;

use crate::support::{Gateway, PATIENCE, within};

pub struct Person {
    /// Every byte that the command has written.
    pub raw: Vec<u8>,
    pty: Pty,
    /// Keeps the terminal open after the command has ended.
    inside: OwnedFd,
    child: Child,
    screen: vt100::Parser,
}

impl Person {
    pub fn runs(gateway: &Gateway, args: &[&str]) -> Self {
        let (pty, pts) = pty_process::open().unwrap();
        pty.resize(Size::new(40, 120)).unwrap();
        let inside = pts.as_fd().try_clone_to_owned().unwrap();
        let plain = gateway.command(args).into_std();
        let variables = plain.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let command = Command::new(plain.get_program()).args(args).env_clear().envs(variables).kill_on_drop(true);
        let screen = vt100::Parser::new(40.try_into().unwrap(), 120.try_into().unwrap(), 0);
        Self { raw: Vec::new(), child: command.spawn(pts).unwrap(), pty, inside, screen }
    }

    pub async fn types(&mut self, keys: &str) {
        self.pty.write_all(keys.as_bytes()).await.unwrap();
    }

    pub async fn sees(&mut self, text: &str) {
        let (deadline, mut buffer) = (tokio::time::Instant::now() + PATIENCE, [0; 4096]);
        while !self.screen.screen().contents().contains(text) {
            let Ok(Ok(count @ 1..)) = tokio::time::timeout_at(deadline, self.pty.read(&mut buffer)).await else {
                panic!("{text:?} is not on the screen:\n{}", self.screen.screen().contents());
            };
            self.raw.extend(&buffer[..count]);
            self.screen.process(&buffer[..count]);
        }
    }

    pub fn resizes(&self, rows: u16, columns: u16) {
        self.pty.resize(Size::new(rows, columns)).unwrap();
    }

    pub fn terminal_is_raw(&self) -> bool {
        !tcgetattr(&self.inside).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        within("the command to end", self.child.wait()).await.unwrap().code()
    }
}
