//! Identifies the author of a control command, and takes the `--comment` flag.

use std::env;

use clap::Args;
use coldlog_core::{admin::Operator, node::Node};

#[derive(Args)]
pub struct Comment {
    /// A note that explains the change, shown by `coldlog status` and `coldlog policy history`
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
}

impl Comment {
    /// Returns a handle that issues control commands as `user@host`, with this comment.
    pub fn operator(self, node: &Node) -> Operator<'_> {
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| env::var(name).ok());
        let user = user.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
        node.operator(format!("{user}@{}", host_name()), self.comment.unwrap_or_default())
    }
}

/// Returns the machine's name, with a hyphen in place of each character that a sidecar's name may not have.
pub fn host_name() -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    rustix::system::uname().nodename().to_string_lossy().replace(|c| !is_allowed(c), "-")
}
