//! The parts of the mirror's `rows` that need no Iceberg.

#[path = "../../../src/mirror/rows/filter.rs"]
mod filter;
#[path = "../../../src/mirror/rows/paths.rs"]
pub mod paths;
#[path = "../../../src/mirror/rows/scalars.rs"]
mod scalars;
#[path = "../../../src/mirror/rows/value.rs"]
mod value;

pub mod transform {
    pub const VALUE: &str = "kafka_value";
}

pub use filter::*;
pub use scalars::*;
pub use value::*;
