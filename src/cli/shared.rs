//! The options, the outcome and the start-up steps that all commands share.

use std::path::PathBuf;

use clap::Args;
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_core::{config::Config, node::Node};
use coldlog_store::{Location, StoreSettings};

use super::{logs::LogFormat, output};
use crate::config::ConfigFile;

const DEFAULT_DATA_DIR: &str = "coldlog-data";

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalOptions {
    /// Path of the TOML configuration file
    #[arg(long, global = true, env = "COLDLOG_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Location of the archive: a path, or an s3://, az://, abfss://, gs:// or hdfs:// URL. Use it instead of --config
    /// to run with the default settings
    #[arg(long, global = true, env = "COLDLOG_STORE", value_name = "URL", hide_env_values = true)]
    pub store: Option<String>,
    /// Directory for caches and other local state. Without --config or --store it also holds the archive, and with no
    /// catalog configured it holds the mirror's catalog and tables. Do not delete it if it holds either
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// Print results as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Log format
    #[arg(long, global = true, env = "COLDLOG_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

impl GlobalOptions {
    /// Returns true if no archive was named, so that the archive is in the data directory.
    pub fn uses_default_archive(&self) -> bool {
        self.config.is_none() && self.store.is_none()
    }

    /// Loads the configuration from --config, or builds the default one from --store. This call blocks.
    pub fn load_config(&self) -> Result<ConfigFile> {
        let location = match (&self.config, &self.store) {
            (Some(_), Some(_)) => bail!(Config, "give --config or --store, not both"),
            (Some(path), None) => return ConfigFile::load(path),
            (None, Some(url)) => Location::parse(url)?,
            (None, None) => {
                let path = self.data_dir.join("store");
                output::print_note(format_args!(
                    "warning: with no --config or --store, the archive is {}. Use it only for testing.",
                    path.display()
                ));
                Location::Directory(path)
            }
        };
        Ok(ConfigFile::with_store(StoreSettings::at(location)))
    }
}

/// Opens an archive that must already exist, for a command that keeps no local state.
pub async fn open_existing(config: &Config) -> Result<Node> {
    let node = Node::open(config, None).await?;
    node.archive.stores.check_marker().await.map_err(as_misconfiguration)?;
    Ok(node)
}

/// Opens an existing archive and loads the policy overrides, for a command that applies policies.
pub async fn open_with_overrides(config: &Config) -> Result<Node> {
    let node = open_existing(config).await?;
    node.control.refresh().await?;
    Ok(node)
}

/// Treats a permanent failure at start-up as a configuration error, since the store was named or set up wrongly.
pub fn as_misconfiguration(error: Error) -> Error {
    if error.is_transient() { error } else { error.with_kind(Kind::Config) }
}

/// The outcome of a command that ran to its end. The command has already printed the details.
#[derive(Clone, Copy, PartialEq)]
pub enum CommandOutcome {
    /// The command found nothing wrong. The exit status is 0.
    Success,
    /// The command found or had a problem. The exit status is 1.
    ProblemsFound,
}
