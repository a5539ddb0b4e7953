//! From decoded values to a table's columns. Free of I/O.

mod columns;
mod declared;
pub mod evolve;
mod filter;
mod scalars;
pub mod transform;
mod value;

pub use columns::Columns;
pub use declared::{declared_column, nest};
pub use filter::Filter;
pub use scalars::{DAY_MICROS, TIMESTAMPS};
pub use value::{Fields, Value};
