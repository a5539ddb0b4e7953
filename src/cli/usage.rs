//! Prints clap's usage errors and help, after redacting secrets in the arguments and variables that they quote.

use std::{ffi::OsString, process::ExitCode};

use clap::Command;
use coldlog_common::redact;

use super::output;

/// Prints a usage error or the help, and returns the exit status.
pub fn report(error: &clap::Error, command: Command) -> ExitCode {
    let text = redacted(error, command, std::env::args_os());
    // A closed pipe leaves nowhere to report a failure to print.
    if text == error.to_string() {
        let _printed_in_colour = error.print();
    } else if error.use_stderr() {
        output::print_note(text.trim_end());
    } else {
        let _printed = output::print(text.trim_end());
    }
    ExitCode::from(if error.use_stderr() { 2 } else { 0 })
}

/// Returns the error's message without secrets.
///
/// clap may quote only a piece of an argument, such as the text before a comma. Such a piece does not look like a URL,
/// so redacting the finished message could miss a secret. The arguments are therefore redacted and parsed again, and
/// the second error's message is used if that error is of the same kind.
fn redacted(error: &clap::Error, command: Command, arguments: impl Iterator<Item = OsString>) -> String {
    let redact_argument = |argument: &OsString| {
        let argument = argument.to_string_lossy();
        match argument.split_once('=').filter(|(flag, _)| flag.starts_with("--") && !flag.contains([':', '?'])) {
            Some((flag, value)) => format!("{flag}={}", redact::value(value)),
            None => redact::value(&argument),
        }
    };
    let arguments: Vec<OsString> = arguments.collect();
    let hidden: Vec<String> = arguments.iter().map(redact_argument).collect();
    let has_secret = arguments.iter().zip(&hidden).any(|(given, hidden)| given.to_string_lossy() != hidden.as_str());
    let text = match command.try_get_matches_from(hidden) {
        _ if !has_secret => error.to_string(),
        Err(repeated) if repeated.kind() == error.kind() => repeated.to_string(),
        _ => format!(
            "error: {}. The details are not shown, because an argument seems to hold a secret; take the credentials \
             and the query out of its URL",
            error.kind()
        ),
    };
    redact::text(&text).into_owned()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn no_usage_error_of_any_flag_shows_a_secret() {
        let mut cli = Cli::command();
        cli.build();
        let mut errors_that_quoted_it = 0;
        for command in cli.get_subcommands().filter(|command| command.get_name() != "help") {
            for url in
                ["https://me:hush, hush@h.example/a", "https://h.example/a?sv=hush,1&sig=hush", "me:hush,x@h.example:1"]
            {
                let flags = command.get_arguments().filter_map(|argument| argument.get_long());
                for argument in flags.map(|flag| format!("--{flag}={url}")).chain([url.to_owned()]) {
                    let arguments = ["coldlog", command.get_name(), &argument].map(OsString::from);
                    let Err(error) = cli.clone().try_get_matches_from(&arguments) else { continue };
                    errors_that_quoted_it += usize::from(error.to_string().contains("hush"));
                    let text = redacted(&error, cli.clone(), arguments.into_iter());
                    assert!(!text.contains("hush"), "{text}");
                }
            }
        }
        assert!(errors_that_quoted_it > 50, "{errors_that_quoted_it}");
    }
}
