//! Reads the TOML configuration file, and reports each mistake with its file, line and key.
//!
//! Each crate declares its own sections as serde structs whose fields are [`Setting`]s, and converts them to its
//! settings. No message quotes text that may be a secret.

mod document;
mod setting;
mod table;

pub use document::{Document, read_text};
pub use setting::{Mistake, Setting, named, unknown_key};
pub use table::{Section, Table};
pub use toml::Spanned;
