//! Printing that never panics on a closed pipe, and progress bars.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use coldlog_common::{
    error::{Context, Error, Result},
    redact,
};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

static NOTES_ARE_LOGGED: AtomicBool = AtomicBool::new(false);

/// A reader that has had enough, such as `head`, is no failure.
pub fn written(outcome: io::Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("standard output"),
    }
}

pub fn print(text: impl Display) -> Result<()> {
    written(writeln!(io::stdout(), "{text}")).map(drop)
}

/// As JSON, or in words.
pub fn show<T: Serialize>(json: bool, result: &T, describe: impl FnOnce(&T) -> String) -> Result<()> {
    if json { print(serde_json::json!(result)) } else { print(describe(result)) }
}

/// From now on, so that standard error has one format.
pub fn log_notes() {
    NOTES_ARE_LOGGED.store(true, Ordering::Relaxed);
}

pub fn note(text: impl Display) {
    if NOTES_ARE_LOGGED.load(Ordering::Relaxed) {
        return tracing::warn!("{text}");
    }
    let _nowhere_to_say_so = writeln!(io::stderr(), "{}", redact::text(&text.to_string()));
}

pub fn complain(error: &Error) {
    if NOTES_ARE_LOGGED.load(Ordering::Relaxed) {
        return tracing::error!("{error}");
    }
    note(format_args!("error: {error}"));
}

/// `columns` has a heading for each; one that begins with `>` is set to the right.
pub fn table<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let headings = columns.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<[String; N]> = [headings].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(columns).map(|((cell, width), heading)| {
            if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Drawn only on a terminal.
pub fn progress_bar(length: u64, template: &str) -> ProgressBar {
    let bar = ProgressBar::new(length);
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    bar
}

pub fn bytes_bar(bytes: u64) -> ProgressBar {
    progress_bar(bytes, "{wide_bar} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left")
}
