//! The parsers of the mirror and of the replay endpoint, compiled again without Iceberg or a network for the fuzz
//! targets.

#![allow(dead_code, unused_imports, reason = "the fuzz targets use only a part of each module")]

#[path = "../../crates/mirror/src/decode/mod.rs"]
mod decode;
mod http;
pub mod mirror_checks;
#[path = "../../crates/mirror/src/record_memory.rs"]
mod record_memory;
pub mod replay_checks;
#[path = "../../crates/replay/src/requests.rs"]
mod requests;
mod rows;
mod settings;
#[path = "../../crates/replay/src/wire.rs"]
mod wire;
