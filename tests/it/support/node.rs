//! Simulates one machine with a temporary directory, and runs `coldlog` commands on it.

use std::{
    env, fs,
    ops::Range,
    path::{Path, PathBuf},
    process::Stdio,
};

use coldlog::v1::{Cluster, SidecarStatus};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    expect::assert_mentions,
    sidecar::Sidecar,
    wait::{until, with_timeout},
};

/// One machine's configuration, environment variables, data dir and log dir.
pub struct Node {
    root: TempDir,
    config: toml::Table,
    variables: Vec<(String, String)>,
}

impl Node {
    pub fn new() -> Self {
        let node = Self { root: TempDir::new().unwrap(), config: toml::Table::new(), variables: Vec::new() };
        fs::create_dir(node.log_dir()).unwrap();
        node
    }

    /// Sets a key of the configuration file. `table` may be dotted.
    pub fn set(mut self, table: &str, key: &str, value: impl Into<toml::Value>) -> Self {
        let table = table.split('.').fold(&mut self.config, |parent, name| {
            parent.entry(name).or_insert(toml::Table::new().into()).as_table_mut().unwrap()
        });
        table.insert(key.into(), value.into());
        self
    }

    /// Adds top-level tables, given as TOML.
    pub fn with(mut self, tables: &str) -> Self {
        self.config.extend(tables.parse::<toml::Table>().unwrap());
        self
    }

    /// Removes a table from the configuration. `table` may name a nested table, such as `keys.main`.
    pub fn without(mut self, table: &str) -> Self {
        let removed = match table.split_once('.') {
            Some((parent, name)) => self.config[parent].as_table_mut().unwrap().remove(name),
            None => self.config.remove(table),
        };
        assert!(removed.is_some(), "there is no table {table}");
        self
    }

    pub fn config_text(&self) -> String {
        self.config.to_string()
    }

    /// Sets an environment variable for the node's commands.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn request_timeout(self, timeout: &str) -> Self {
        self.set("stores.default", "request_timeout", timeout)
    }

    /// Names the node's sidecar, and makes it apply control commands and write heartbeats every 100 ms.
    pub fn fast_polling(self, name: &str) -> Self {
        self.set("control", "interval", "100ms").env("COLDLOG_NAME", name)
    }

    pub fn cache(self, memory: &str, disk: &str) -> Self {
        self.set("cache", "memory", memory).set("cache", "disk", disk)
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn log_dir(&self) -> PathBuf {
        self.root().join("logs")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.root().join("state")
    }

    /// Builds a `coldlog` command that runs in this node's directory. If the node has no settings, the command gets
    /// neither `--config` nor `--data-dir`. The binary is the one that `COLDLOG_BIN` names, or else the one just built.
    pub fn command(&self, args: &[&str]) -> Command {
        let binary = env::var("COLDLOG_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_coldlog").into());
        self.command_of(std::path::absolute(binary).unwrap().to_str().unwrap(), args)
    }

    /// Builds a command like `command`, but for another binary.
    pub fn command_of(&self, program: &str, args: &[&str]) -> Command {
        const INHERITED: [&str; 5] =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RUST_LOG", "RUST_BACKTRACE", "LLVM_PROFILE_FILE"];
        let mut command = Command::new(program);
        command.args(args).current_dir(self.root()).stdin(Stdio::null()).kill_on_drop(true);
        // The developer's own settings must not lead a test to a real store.
        command.env_clear().env("HOME", self.root()).env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs(env::vars_os().filter(|(name, _)| INHERITED.iter().any(|inherited| name == inherited)));
        command.envs(self.variables.iter().cloned());
        if !self.config.is_empty() {
            let config = self.root().join("coldlog.toml");
            fs::write(&config, self.config_text()).unwrap();
            command.arg("--config").arg(config).arg("--data-dir").arg(self.data_dir());
        }
        command
    }

    /// Runs `coldlog` with `args` until it exits.
    pub async fn run(&self, args: &[&str]) -> Outcome {
        Outcome::of(self.command(args)).await
    }

    /// Runs `tier` on the log dir.
    pub async fn tier(&self, flags: &[&str]) -> Outcome {
        self.run(&[&["tier", self.log_dir().to_str().unwrap(), "--json"], flags].concat()).await
    }

    /// Returns the JSON that `coldlog ls` prints for a topic's first partition.
    pub async fn ls(&self, topic: &str) -> Value {
        self.run(&["ls", topic, "--json"]).await.succeeded().json()["partitions"][0].take()
    }

    /// Waits until `cat` prints exactly these offsets of the topic.
    pub async fn await_offsets(&self, topic: &str, offsets: Range<i64>) {
        let what = format!("`cat` to print {offsets:?}");
        let expected = Vec::from_iter(offsets);
        until(&what, async || self.run(&["cat", topic]).await.offsets() == expected).await;
    }

    /// Waits until `status` satisfies a condition, whatever its exit code.
    pub async fn status_when(&self, what: &str, condition: impl Fn(&Cluster) -> bool) -> Cluster {
        with_timeout(what, async {
            loop {
                let cluster = serde_json::from_value(self.run(&["status", "--json"]).await.json()).unwrap();
                if condition(&cluster) {
                    return cluster;
                }
            }
        })
        .await
    }

    /// Runs a control command, waits until every live sidecar has applied it, and returns the status at that point.
    pub async fn run_until_applied(&self, args: &[&str]) -> Cluster {
        self.run(args).await.succeeded();
        let is_ready = |sidecar: &SidecarStatus| sidecar.up_to_date || sidecar.state != "live";
        self.status_when("the control command to be applied", |cluster| cluster.sidecars.iter().all(is_ready)).await
    }

    /// Starts a sidecar on loopback TCP, with access to the node's log dir.
    pub async fn serve(self) -> Sidecar {
        let log_dir = self.log_dir();
        let flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--log-dir", log_dir.to_str().unwrap()];
        Sidecar::start(self, &flags).await
    }
}

/// The exit code and output of a finished command.
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Outcome {
    pub async fn of(mut command: Command) -> Self {
        let output = with_timeout("coldlog to exit", command.output()).await.unwrap();
        Self { code: output.status.code(), stdout: output.stdout, stderr: String::from_utf8(output.stderr).unwrap() }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0, &[])
    }

    /// Asserts the exit code, and that standard error contains each of `words`.
    #[track_caller]
    pub fn exited(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert_mentions(&self.stderr, words);
        self
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the offsets of the records that `cat` printed.
    pub fn offsets(&self) -> Vec<i64> {
        self.json_lines().iter().map(|record| record["offset"].as_i64().unwrap()).collect()
    }
}
