//! A Debezium connector's settings and state, from Kafka Connect's REST API.

use std::collections::BTreeMap;

use coldlog_common::error::{Error, Kind, Result, bail};
use serde::Deserialize;

use crate::{
    http::{Headers, Http, basic_auth},
    settings::ConnectSettings,
};

/// A client of Kafka Connect's REST API.
pub struct Connect {
    http: Http,
    pub url: String,
    headers: Headers,
}

/// A connector's settings and status. It has no `Debug` implementation because the settings include secrets.
pub struct Connector {
    pub name: String,
    settings: BTreeMap<String, Option<String>>,
    /// The root cause, if the connector or its task has failed.
    pub failure: Option<String>,
    /// The array column that the connector failed to convert, as `SCHEMA.TABLE.COLUMN`.
    pub failed_array: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConnectorListing {
    info: ConnectorInfo,
    status: ConnectorStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConnectorInfo {
    config: BTreeMap<String, Option<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConnectorStatus {
    connector: TaskStatus,
    tasks: Vec<TaskStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskStatus {
    state: String,
    trace: Option<String>,
}

impl Connect {
    pub fn new(settings: &ConnectSettings) -> Result<Self> {
        Ok(Self {
            http: Http::new(settings.ca.as_deref())?,
            url: settings.url.as_str().trim_end_matches('/').into(),
            headers: basic_auth(settings.login.as_ref()),
        })
    }

    /// Finds the connector that writes the topics with this prefix.
    pub fn connector(&self, prefix: &str) -> Result<Connector> {
        let advise = |error: Error| error.with_advice("check url and credentials_file in [sources.connect]");
        let reply = self.http.send_with_retries(
            &format!("{}/connectors?expand=info&expand=status", self.url),
            &self.headers,
            None,
        );
        let listed: BTreeMap<String, ConnectorListing> = reply.and_then(|reply| reply.json()).map_err(advise)?;
        let connectors = listed.into_iter().map(|(name, listed)| Connector::new(name, listed));
        let mut matching = connectors.filter(|connector| connector.get("topic.prefix") == Some(prefix));
        match (matching.next(), matching.next()) {
            (Some(only), None) => Ok(only),
            (Some(first), Some(second)) => {
                bail!(Refused, "{} and {} both have topic.prefix={prefix}; delete one of them", first.name, second.name)
            }
            (None, _) => Err(Error::new(Kind::Refused, format!("no connector has topic.prefix={prefix}"))
                .with_advice("create it, or set url in [sources.connect] to the Connect cluster that runs it")),
        }
    }
}

impl Connector {
    fn new(name: String, listed: ConnectorListing) -> Self {
        let mut tasks = listed.status.tasks.into_iter().chain([listed.status.connector]);
        let trace = tasks.find(|task| task.state == "FAILED").map(|task| task.trace.unwrap_or_default());
        let failed_array = trace.as_deref().and_then(failed_array);
        Self { name, failed_array, settings: listed.info.config, failure: trace.as_deref().map(root_cause) }
    }

    /// Returns a setting, or `None` if it is absent or blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name)?.as_deref().map(str::trim).filter(|value| !value.is_empty())
    }

    /// Returns true if the setting has this value, ignoring case.
    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    }

    pub fn publication(&self) -> &str {
        self.get("publication.name").unwrap_or("dbz_publication")
    }

    pub fn slot(&self) -> &str {
        self.get("slot.name").unwrap_or("debezium")
    }

    /// Returns the signal tables, through which a snapshot is requested, as `SCHEMA.TABLE`.
    pub fn signal_tables(&self) -> impl Iterator<Item = &str> {
        self.get("signal.data.collection").into_iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    /// Reads the named setting, which lists regular expressions, and joins them into one that matches a whole name.
    pub fn pattern(&self, name: &str) -> Option<String> {
        self.get(name).map(whole_name_pattern)
    }

    /// Returns each entry of `message.key.columns` as a table pattern and its key columns.
    pub fn custom_keys(&self) -> Vec<(String, Vec<String>)> {
        let entries = self.get("message.key.columns").into_iter().flat_map(|list| list.split(';'));
        let key = |(tables, columns): (&str, &str)| {
            (whole_name_pattern(tables), columns.split(',').map(|name| name.trim().into()).collect())
        };
        entries.filter_map(|entry| entry.rsplit_once(':')).map(key).collect()
    }
}

/// Joins a comma-separated list of regular expressions into one. A comma that is escaped or in brackets does not
/// separate expressions.
fn whole_name_pattern(list: &str) -> String {
    let mut parts = vec![String::new()];
    let mut depth = 0usize;
    let mut is_escaped = false;
    for character in list.chars() {
        match character {
            _ if is_escaped => {}
            '[' | '{' => depth += 1,
            ']' | '}' => depth = depth.saturating_sub(1),
            ',' if depth == 0 => {
                parts.push(String::new());
                continue;
            }
            _ => {}
        }
        is_escaped = !is_escaped && character == '\\';
        parts.last_mut().into_iter().for_each(|part| part.push(character));
    }
    format!("^(?:{})$", parts.iter().map(|part| part.trim()).collect::<Vec<_>>().join("|"))
}

/// Finds the array column that a stack trace blames. PostgreSQL's array type names begin with an underscore.
fn failed_array(trace: &str) -> Option<String> {
    let (_, rest) = trace.split_once("Failed to properly convert data value for '")?;
    rest.lines().next()?.split_once("' of type _").map(|(column, _)| column.into())
}

/// Returns the innermost cause in a Java stack trace, shortened if it is long.
fn root_cause(trace: &str) -> String {
    const CHARACTERS_AT_EACH_END: usize = 200;
    let cause = trace.lines().rev().find_map(|line| line.strip_prefix("Caused by: ")).or(trace.lines().next());
    // Cut the middle, where Debezium prints its offsets. The explanation is at the end.
    let mut characters: Vec<char> = cause.unwrap_or("Kafka Connect reports no cause").chars().collect();
    if characters.len() > 2 * CHARACTERS_AT_EACH_END {
        characters.splice(CHARACTERS_AT_EACH_END..characters.len() - CHARACTERS_AT_EACH_END, ['…']);
    }
    characters.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_expressions_is_split_only_between_them() {
        assert_eq!(whole_name_pattern(r"a\.b, c{1,2},[,x]\,"), r"^(?:a\.b|c{1,2}|[,x]\,)$");
    }
}
