//! Sets up an archive with two named stores and two encryption keys.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use tempfile::TempDir;

use super::{archive::Archive, node::Node};

/// A topic rule that compresses and encrypts `payments.*`, and stores it in `vault`.
pub const ENCRYPTED_RULE: &str =
    "[[topics]]\nmatch = 'payments.*'\nstore = 'vault'\ncompression = 'zstd'\nencryption_key = 'main'";

/// An archive with the stores `default` and `vault`, and the keys `main` and `next`.
pub struct Stores {
    pub default: Archive,
    pub vault: Archive,
    keys: TempDir,
}

impl Stores {
    /// Creates the archive with both stores in directories.
    pub async fn directories() -> Self {
        Self::with_default_store(Archive::uninitialized()).await
    }

    /// Creates the archive with the given default store, and a directory as `vault`.
    pub async fn with_default_store(default: Archive) -> Self {
        let stores = Self { default, vault: Archive::uninitialized(), keys: TempDir::new().unwrap() };
        fs::write(stores.keys.path().join("main"), BASE64_STANDARD.encode([1; 32])).unwrap();
        fs::write(stores.keys.path().join("next"), BASE64_STANDARD.encode([2; 32])).unwrap();
        stores.node("").run(&["init"]).await.succeeded();
        stores
    }

    /// Returns a node that has both stores, both keys, and the additional TOML `tables`.
    pub fn node(&self, tables: &str) -> Node {
        let with_key =
            |node: Node, name| node.set(&format!("keys.{name}"), "file", self.keys.path().join(name).to_str().unwrap());
        ["main", "next"].into_iter().fold(self.vault.add_to(self.default.node(), "vault"), with_key).with(tables)
    }
}

impl Node {
    /// Configures an encryption key whose 32 bytes all equal `byte`.
    pub fn key(self, name: &str, byte: u8) -> Self {
        fs::write(self.root().join(name), BASE64_STANDARD.encode([byte; 32])).unwrap();
        self.set(&format!("keys.{name}"), "file", name)
    }
}

/// Returns true if `bytes` contains `part`.
pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
