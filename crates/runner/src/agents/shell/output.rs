//! Extracts one command's output and exit status from everything that the shell's terminal prints.

use std::path::Path;

use vte::{Parser, Perform};

use crate::reply::overlap;

const ESC: char = '\x1b';
const BEL: u8 = 7;

/// The shell prints one marker before the command, and another with the exit status after it. The markers are escape
/// sequences that terminals do not recognise, so they are never displayed.
pub struct Output {
    /// The common prefix of both markers, without the ESC. It is random for each command, so output cannot contain it
    /// by chance.
    marker: String,
    unread: Vec<u8>,
    begun: bool,
    parser: Parser,
    plain: Plain,
}

/// The text that a terminal would print, without escape sequences and with only tabs and line feeds as controls.
#[derive(Default)]
struct Plain(String);

impl Output {
    pub fn new() -> Self {
        let marker = format!("]7770;{};", uuid::Uuid::new_v4().simple());
        Self { marker, unread: Vec::new(), begun: false, parser: Parser::default(), plain: Plain::default() }
    }

    /// Returns the line to type to run `file`. The shell's prompt is set to an end marker too, because Ctrl+C and some
    /// errors make the shell skip the rest of the line. A line that has printed its own end marker clears the prompt.
    pub fn line_that_runs(&self, file: &str, terminal: &Path) -> String {
        let (marker, terminal) = (&self.marker, terminal.display());
        let print = |what| format!(r#"{{ command printf '\033{marker}%s\007' {what} >{terminal}; }} 2>/dev/null"#);
        format!("PS1='{ESC}{marker}$?\x07'; {}; command . {file} </dev/null; {} && PS1=\n", print("begin"), print("$?"))
    }

    pub fn has_begun(&self) -> bool {
        self.begun
    }

    /// Returns the command's output in `chunk`, and its exit status if the command ended in that chunk.
    pub fn read(&mut self, chunk: &[u8]) -> (String, Option<i32>) {
        let marker = format!("{ESC}{}", self.marker).into_bytes();
        self.unread.extend_from_slice(chunk);
        let mut status = None;
        while status.is_none() {
            let Some(at) = self.unread.windows(marker.len()).position(|window| window == marker) else {
                self.pass(self.unread.len() - overlap(&self.unread, &marker));
                break;
            };
            self.pass(at);
            let Some(end) = self.unread.iter().position(|&byte| byte == BEL) else { break };
            let word = String::from_utf8_lossy(&self.unread[marker.len()..end]);
            self.begun |= word == "begin";
            status = word.parse().ok();
            self.unread.drain(..=end);
        }
        (std::mem::take(&mut self.plain.0), status)
    }

    fn pass(&mut self, count: usize) {
        if self.begun {
            self.parser.advance(&mut self.plain, &self.unread[..count]);
        }
        self.unread.drain(..count);
    }
}

impl Perform for Plain {
    fn print(&mut self, character: char) {
        self.0.extend(Some(character).filter(|character| !character.is_control()));
    }

    fn execute(&mut self, control: u8) {
        self.0.extend(Some(char::from(control)).filter(|control| matches!(control, '\t' | '\n')));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_status_are_the_same_however_the_output_is_divided() {
        for size in 1..60 {
            let mut output = Output::new();
            let marker = format!("{ESC}{}", output.marker);
            let shown = format!("old{marker}begin\x07\x1b[31m字\x1b[0m\tb\r\n{marker}$?\x07c{marker}3\x07");
            let read: Vec<_> = shown.as_bytes().chunks(size).map(|chunk| output.read(chunk)).collect();
            assert_eq!(read.iter().map(|(text, _)| text.as_str()).collect::<String>(), "字\tb\nc");
            assert_eq!(read.last().unwrap().1, Some(3));
        }
    }
}
