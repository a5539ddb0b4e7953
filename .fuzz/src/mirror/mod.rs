//! The mirror's decoders and its filter, without Iceberg or a network.

pub mod checks;
#[path = "../../../src/mirror/decode/mod.rs"]
mod decode;
mod http;
mod rows;
mod settings;
