//! The parts of the mirror's `rows` that need no Iceberg.

#[path = "../../crates/mirror/src/rows/filter.rs"]
mod filter;
#[path = "../../crates/mirror/src/rows/paths.rs"]
pub mod paths;
#[path = "../../crates/mirror/src/rows/scalars.rs"]
mod scalars;
#[path = "../../crates/mirror/src/rows/value.rs"]
mod value;

pub mod transform {
    pub const VALUE: &str = "kafka_value";
}

pub use filter::*;
pub use scalars::*;
pub use value::*;
