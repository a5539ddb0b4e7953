//! Runs two sidecars on one archive, for tests of commands that apply to a whole cluster.

use super::{archive::Archive, node::Node, sidecar::Sidecar};

/// Two sidecars, named `a` and `b`, that share only their archive, and a third node for an operator's commands.
pub struct SidecarPair {
    pub sidecars: [Sidecar; 2],
    pub operator: Node,
}

impl SidecarPair {
    pub async fn on(archive: &Archive) -> Self {
        Self::of(|| archive.node()).await
    }

    pub async fn of(node: impl Fn() -> Node) -> Self {
        let sidecars = [node().fast_polling("a").serve().await, node().fast_polling("b").serve().await];
        Self { sidecars, operator: node().fast_polling("unused").env("USER", "ops") }
    }

    /// Kills both sidecars, and restarts them with empty data dirs.
    pub async fn restart(self) -> Self {
        let [a, b] = self.sidecars;
        let nodes = [a.kill().await, b.kill().await];
        nodes.iter().for_each(|node| std::fs::remove_dir_all(node.data_dir()).unwrap());
        let [a, b] = nodes;
        Self { sidecars: [a.serve().await, b.serve().await], ..self }
    }
}
