//! The replay endpoint's request parser.

pub mod checks;
#[path = "../../../src/replay/requests.rs"]
mod requests;
#[path = "../../../src/replay/room.rs"]
mod room;
#[path = "../../../src/replay/wire.rs"]
mod wire;
