//! An archive over two stores, with two keys.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use tempfile::TempDir;

use super::{archive::Archive, node::Node};

pub const SEALED: &str =
    "[[topics]]\nmatch = 'payments.*'\nstore = 'vault'\ncompression = 'zstd'\nencryption_key = 'main'";

pub struct Stores {
    pub default: Archive,
    pub vault: Archive,
    keys: TempDir,
}

impl Stores {
    pub async fn directories() -> Self {
        Self::around(Archive::absent()).await
    }

    /// Adds a directory as the vault.
    pub async fn around(default: Archive) -> Self {
        let stores = Self { default, vault: Archive::absent(), keys: TempDir::new().unwrap() };
        fs::write(stores.keys.path().join("main"), BASE64_STANDARD.encode([1; 32])).unwrap();
        fs::write(stores.keys.path().join("next"), BASE64_STANDARD.encode([2; 32])).unwrap();
        stores.node("").run(&["init"]).await.succeeded();
        stores
    }

    /// With both stores, the keys `main` and `next`, and these further tables.
    pub fn node(&self, tables: &str) -> Node {
        let with_key =
            |node: Node, name| node.set(&format!("keys.{name}"), "file", self.keys.path().join(name).to_str().unwrap());
        ["main", "next"].into_iter().fold(self.vault.add_to(self.default.node(), "vault"), with_key).with(tables)
    }
}

impl Node {
    pub fn key(self, name: &str, byte: u8) -> Self {
        fs::write(self.root().join(name), BASE64_STANDARD.encode([byte; 32])).unwrap();
        self.set(&format!("keys.{name}"), "file", name)
    }
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
