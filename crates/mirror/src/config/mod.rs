//! Parses the mirror's sections of the configuration file.

mod catalog;
mod connections;
mod tables;

pub use catalog::{CatalogSection, catalog};
pub use connections::{BrokerSection, ServerSection, SourceSection, brokers, registry, sources};
pub use tables::{TableSection, table_rules};
