//! From decoded values to a table's columns. Free of I/O.

mod columns;
mod declared;
pub mod evolve;
mod filter;
mod nulls;
pub mod paths;
mod rescue;
pub mod retype;
mod scalars;
pub mod transform;
pub mod unknown_fields;
mod value;

pub use columns::Columns;
pub use declared::{Declared, nest};
pub use filter::Filter;
pub use nulls::NULLS;
pub use rescue::{RESCUED, Rescued, pointer_steps};
pub use scalars::{DAY_MICROS, TIMESTAMPS, is_whole_micros};
pub use value::{Fields, Value};
