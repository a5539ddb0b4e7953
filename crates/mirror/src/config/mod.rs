//! Parses the mirror's sections of the configuration file.

mod catalog;
mod connections;
mod tables;

pub use catalog::{CatalogSection, catalog};
pub use connections::{ServerSection, SourceSection, registry, sources};
pub use tables::{TableSection, table_rules};
