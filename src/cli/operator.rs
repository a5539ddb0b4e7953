//! Who makes a change, and why.

use std::env;

use clap::Args;
use coldlog_core::{cluster::operate::Operator, node::Node};

#[derive(Args)]
pub struct Comment {
    /// Why, for `status` and `policy history`
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
}

impl Comment {
    pub fn operator(self, node: &Node) -> Operator<'_> {
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| env::var(name).ok());
        let user = user.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
        Operator {
            node,
            name: format!("{user}@{}", host_name()),
            comment: self.comment.unwrap_or_default(),
            mirror: false,
        }
    }
}

pub fn host_name() -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    rustix::system::uname().nodename().to_string_lossy().replace(|c| !is_plain(c), "-")
}
