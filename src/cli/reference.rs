//! Generates the command reference from the definitions behind `--help`, and tests that the committed page is current.

use std::{env, fmt::Write, fs};

use clap::{Command, CommandFactory};

use super::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/commands.md");

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set())
}

fn help(command: &Command, name: &str) -> String {
    let command = command.clone().bin_name(name).term_width(116).disable_help_subcommand(true);
    let help = command.mut_args(|argument| argument.hide_env_values(true)).render_long_help().to_string();
    help.lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

fn write_sections(page: &mut String, parent: &Command, parent_name: &str) {
    for command in subcommands(parent) {
        let name = format!("{parent_name} {}", command.get_name());
        write!(page, "\n## {name}\n\n```text\n{}\n```\n", help(command, &name)).unwrap();
        write_sections(page, command, &name);
    }
}

fn reference() -> String {
    let cli = Cli::command();
    let links: Vec<String> =
        subcommands(&cli).map(|command| format!("[{0}](#coldlog-{0})", command.get_name())).collect();
    let mut page = format!(
        "<!-- `make docs` generates this page from the help text in src/cli. Edit that text instead. -->\n\n\
         # Commands\n\nThis page shows the `--help` of every command. The global options apply to all of them.\n\n\
         {}\n\n```text\n{}\n```\n",
        links.join(" ·\n"),
        help(&cli, "coldlog")
    );
    write_sections(&mut page, &cli, "coldlog");
    page
}

#[test]
#[cfg_attr(not(feature = "mirror"), ignore = "the page includes the mirror's commands")]
fn the_command_reference_matches_the_help() {
    if env::var_os("COLDLOG_UPDATE_DOCS").is_some() {
        fs::write(PAGE, reference()).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == reference(), "{PAGE} is out of date; run `make docs`");
}
