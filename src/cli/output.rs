//! All that the commands print goes through here, so that outside text cannot control the terminal.

use crate::model::{is_uuid, printable};
use crate::store;
use clap::builder::styling::{AnsiColor, Style};
use serde_json::Value;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};
use tabwriter::TabWriter;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

static COLOUR: LazyLock<bool> = LazyLock::new(|| {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
});

/// Standard output. Once its reader has left, the command still finishes and keeps its exit status.
pub struct Stdout;

fn unless_closed<T>(result: io::Result<T>, closed: T) -> io::Result<T> {
    result.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(closed) } else { Err(error) })
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(io::stdout().flush(), ())
    }
}

/// Text that is safe to print, in colour on a terminal.
#[derive(Clone, Debug)]
pub struct Cell(String);

pub fn styled(style: Style, text: impl ToString) -> Cell {
    let (style, text) = (if *COLOUR { style } else { PLAIN }, printable(&text.to_string()));
    Cell(format!("{style}{}{style:#}", if text.is_empty() { "-" } else { &text }))
}

pub fn cell(text: impl ToString) -> Cell {
    styled(PLAIN, text)
}

impl std::fmt::Display for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> io::Result<()> {
    columns(out, [headings.map(|heading| styled(BOLD, heading))].into_iter().chain(rows))
}

/// Aligned lines of the form `NAME = VALUE`.
pub fn facts<'a>(out: &mut impl Write, facts: impl IntoIterator<Item = (&'a str, String)>) -> io::Result<()> {
    columns(out, facts.into_iter().map(|(name, value)| [cell(name), cell(format!("= {value}"))]))
}

fn columns<const N: usize>(
    out: &mut impl Write,
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> io::Result<()> {
    let mut aligned = TabWriter::new(out).ansi(*COLOUR);
    for row in rows {
        writeln!(aligned, "{}", row.map(|cell| cell.0).join("\t"))?;
    }
    aligned.flush()
}

pub fn line(out: &mut impl Write, text: &str) -> io::Result<()> {
    writeln!(out, "{}", printable(text))
}

/// Also escapes DEL, the C1 controls and the bidirectional overrides, which JSON allows unescaped.
pub fn json(out: &mut impl Write, value: &Value) -> io::Result<()> {
    let mut safe = String::new();
    for c in format!("{value:#}").chars() {
        if c < '\u{7f}' || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            safe.push(c);
        } else {
            safe += &format!("\\u{:04x}", u32::from(c));
        }
    }
    writeln!(out, "{safe}")
}

/// A line on standard error. There is nowhere to report that this failed.
pub fn complain(text: &str) {
    drop(line(&mut io::stderr(), &format!("allocnet: {text}")));
}

/// An alloc's ID as Nomad shortens it, and a container's as Docker does.
pub fn short_id(id: &str) -> &str {
    let is_digest = id.len() == 64 && id.bytes().all(|b| b.is_ascii_hexdigit());
    let short = if is_uuid(id) { id.get(..8) } else { id.get(..12).filter(|_| is_digest) };
    short.unwrap_or(id)
}

/// RFC 3339 in UTC, from milliseconds since 1970.
pub fn timestamp(millis: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799_999;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(millis.min(END_OF_9999))).to_string()
}

/// The time since `millis`, in its two largest units.
pub fn age(millis: u64) -> String {
    let elapsed = Duration::from_secs(store::now().saturating_sub(millis) / 1000);
    humantime::format_duration(elapsed).to_string().split(' ').take(2).collect()
}
