//! Two sidecars, `a` and `b`, that share nothing but their archive, and an operator's machine.

use super::{archive::Archive, node::Node, sidecar::Sidecar};

pub struct Pair {
    pub sidecars: [Sidecar; 2],
    pub operator: Node,
}

impl Pair {
    pub async fn on(archive: &Archive) -> Self {
        Self::of(|| archive.node()).await
    }

    pub async fn of(node: impl Fn() -> Node) -> Self {
        let sidecars = [node().lively("a").serve().await, node().lively("b").serve().await];
        Self { sidecars, operator: node().lively("unused").env("USER", "ops") }
    }

    /// Kills both, and starts them with empty data dirs.
    pub async fn restart(self) -> Self {
        let [a, b] = self.sidecars;
        let nodes = [a.kill().await, b.kill().await];
        nodes.iter().for_each(|node| std::fs::remove_dir_all(node.data_dir()).unwrap());
        let [a, b] = nodes;
        Self { sidecars: [a.serve().await, b.serve().await], ..self }
    }
}
