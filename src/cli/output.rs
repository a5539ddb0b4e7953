//! Prints results, warnings, tables and progress bars. A closed pipe never causes a panic.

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

/// Checks a write to standard output. Returns false if the process at the other end, such as `head`, has closed the
/// pipe.
pub fn check_write(outcome: io::Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("standard output"),
    }
}

/// Prints a line to standard output.
pub fn print(text: impl Display) -> Result<()> {
    check_write(writeln!(io::stdout(), "{text}")).map(drop)
}

/// Prints `result` as JSON if `json` is set, and otherwise as the text that `describe` returns.
pub fn print_result<T: Serialize>(json: bool, result: &T, describe: impl FnOnce(&T) -> String) -> Result<()> {
    if json { print(serde_json::json!(result)) } else { print(describe(result)) }
}

/// Sends later notes and errors to the log, so that everything on standard error has the same format.
pub fn log_notes() {
    NOTES_ARE_LOGGED.store(true, Ordering::Relaxed);
}

/// Prints a warning or a progress message to standard error.
pub fn print_note(text: impl Display) {
    if NOTES_ARE_LOGGED.load(Ordering::Relaxed) {
        return tracing::warn!("{text}");
    }
    // If standard error is closed, the failure cannot be reported anywhere.
    let _ = writeln!(io::stderr(), "{}", redact::text(&text.to_string()));
}

/// Prints an error to standard error.
pub fn print_error(error: &Error) {
    if NOTES_ARE_LOGGED.load(Ordering::Relaxed) {
        return tracing::error!("{error}");
    }
    print_note(format_args!("error: {error}"));
}

/// Formats rows as aligned columns. A column whose heading begins with `>` is right-aligned.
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

/// Returns a progress bar, which is drawn only if standard error is a terminal.
pub fn progress_bar(length: u64, template: &str) -> ProgressBar {
    let bar = ProgressBar::new(length);
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    bar
}

/// Returns a progress bar that shows bytes, the transfer rate and the remaining time.
pub fn bytes_bar(bytes: u64) -> ProgressBar {
    progress_bar(bytes, "{wide_bar} {binary_bytes}/{binary_total_bytes}  {binary_bytes_per_sec}  {eta} left")
}
