//! Parses and derives the names of tables.

use std::fmt;

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::Topic;

const DEFAULT_NAMESPACE: &str = "kafka";

/// A table's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    /// The levels of the namespace, of which there is at least one.
    pub namespace: Vec<String>,
    /// The name within the namespace.
    pub table: String,
}

impl TableName {
    /// Parses `NAMESPACE.TABLE`. The namespace defaults to `kafka`.
    pub fn parse(text: &str) -> Result<Self> {
        let (namespace, table) = text.rsplit_once('.').unwrap_or((DEFAULT_NAMESPACE, text));
        let is_bad = |part: &str| part.is_empty() || part.len() > 200 || part.trim() != part;
        // A name becomes part of the table's location, which some query engines parse as a URL.
        if text.split('.').any(is_bad) || text.contains(|c: char| c.is_control() || "/\\?#%:".contains(c)) {
            bail!(Config, "{text:?} should be NAMESPACE.TABLE, each of 1 to 200 bytes, with none of / \\ ? # % :");
        }
        Ok(Self { namespace: namespace.split('.').map(Into::into).collect(), table: table.into() })
    }

    /// Returns the default name of a topic's table.
    pub fn of(topic: &Topic) -> Self {
        Self { namespace: vec![DEFAULT_NAMESPACE.into()], table: topic.as_str().replace(['.', '-'], "_") }
    }

    /// Returns the name of this table's dead-letter table.
    pub fn dead_letter_table(&self) -> Self {
        self.with_suffix("errors")
    }

    /// Returns the name with `_` and the suffix appended.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        Self { namespace: self.namespace.clone(), table: format!("{}_{suffix}", self.table) }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace.join("."), self.table)
    }
}
