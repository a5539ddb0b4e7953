//! The shell completions and manual pages that the packages carry.

use std::{fs, path::PathBuf};

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use coldlog_common::error::{Context, Result};

use super::Cli;

#[derive(Args)]
pub struct Generate {
    folder: PathBuf,
}

impl Generate {
    /// Blocks.
    pub fn run(&self) -> Result<()> {
        let write = || {
            fs::create_dir_all(&self.folder)?;
            for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
                clap_complete::generate_to(shell, &mut Cli::command(), "coldlog", &self.folder)?;
            }
            clap_mangen::generate_to(Cli::command(), &self.folder)
        };
        write().context(self.folder.display())
    }
}
