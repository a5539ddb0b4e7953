//! Converts decoded values to a table's columns. Only `spill` does any I/O.

mod columns;
mod declared;
pub mod evolve;
mod filter;
mod nulls;
pub mod paths;
mod rescue;
pub mod retype;
mod scalars;
mod spill;
pub mod transform;
pub mod unknown_fields;
mod value;

pub use self::{
    columns::{Columns, MAX_ROW_BYTES},
    declared::{Declared, nest},
    filter::Filter,
    nulls::NULLS,
    rescue::{RESCUED, Rescued, pointer_steps},
    scalars::{DAY_MICROS, TIMESTAMPS, is_whole_micros},
    spill::Spill,
    value::{Fields, Value},
};
