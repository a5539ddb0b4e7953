//! Generates the shell completions and manual pages that the packages include.

use std::{fs, path::PathBuf};

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use coldlog_common::error::{Context, Result};

use super::Cli;

#[derive(Args)]
pub struct Generate {
    directory: PathBuf,
}

impl Generate {
    /// Writes the files. This call blocks.
    pub fn run(&self) -> Result<()> {
        let write = || {
            fs::create_dir_all(&self.directory)?;
            for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
                clap_complete::generate_to(shell, &mut Cli::command(), "coldlog", &self.directory)?;
            }
            clap_mangen::generate_to(Cli::command(), &self.directory)
        };
        write().context(self.directory.display())
    }
}
