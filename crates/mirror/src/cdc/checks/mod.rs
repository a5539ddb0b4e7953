//! Checks a database's catalog and its Debezium connector for problems that the event stream does not reveal.
//!
//! There are two kinds of finding. A `Problem` is a fault in the current settings, and stops mirroring until they
//! change. A `SnapshotRequirement` records past damage. It is stored with the change log, and stops mirroring until the
//! stream has a later Debezium snapshot of the table. Most problems also create a requirement, so fixing the setting is
//! not enough.
//!
//! The source is inspected after the topics' end offsets are read. Every change that the mirror commits is therefore
//! older than the inspection.

mod baseline;
mod catalog;
mod connector;
mod connector_rules;
mod postgres;
mod problem;
mod review;
mod table_rules;

use std::{collections::HashMap, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::Topic;
use parking_lot::Mutex;

pub use self::{
    baseline::Baseline,
    catalog::{SourceCatalog, SourceColumn, SourceTable},
    postgres::{Postgres, TABLE_SCAN_TIMEOUT, identifier},
    review::{Review, ReviewOutcome, RowCounts},
};
use self::{
    baseline::SnapshotRequirement,
    connector::{Connect, Connector},
    problem::{AffectedTables, Problem},
};
use super::{
    names::{CapturedTable, Database},
    table_pair::TablePair,
};
use crate::{
    iceberg::lakehouse::Lakehouse,
    settings::{Format, MirrorOptions, MirrorSettings, SourceSettings, TableRule, matching_rule},
};

/// The databases that a mirror checks, by topic prefix. The map is `None` with `--unchecked-source`.
pub struct CheckedSources(Option<HashMap<String, CheckedSource>>);

/// The connections to one source database and its Kafka Connect cluster.
pub struct CheckedSource {
    settings: SourceSettings,
    connect: Connect,
    /// The connection, which is reused between checks.
    postgres: Mutex<Option<Arc<Postgres>>>,
}

/// The state of a database and its connector at one point in time.
pub struct Inspection {
    pub postgres: Arc<Postgres>,
    pub catalog: SourceCatalog,
    connector: Connector,
    indexes_by_topic: HashMap<Topic, usize>,
}

fn unconfigured(what: &str) -> Error {
    Error::new(Kind::Config, format!("the configuration has no [[sources]] for {what}")).with_advice(
        "Debezium's events do not reveal every problem, so add one with a read-only database login and \
         Kafka Connect's URL, or pass --unchecked-source to skip the checks",
    )
}

impl CheckedSources {
    /// Validates the settings and creates the clients, without sending any request.
    pub fn new(settings: &MirrorSettings, options: &MirrorOptions) -> Result<Self> {
        if options.unchecked_source {
            return Ok(Self(None));
        }
        let has_rule = options.topics.is_empty() && settings.tables.iter().any(|rule| rule.format == Format::Debezium);
        if options.format.map_or(has_rule, |format| format == Format::Debezium) && settings.sources.is_empty() {
            return Err(unconfigured("Debezium's topics"));
        }
        let source = |settings: &SourceSettings| Ok((settings.prefix.clone(), CheckedSource::new(settings)?));
        settings.sources.iter().map(source).collect::<Result<_>>().map(|sources| Self(Some(sources)))
    }

    /// Inspects a database, or returns `None` with `--unchecked-source`.
    pub fn inspect(&self, database: &Database) -> Result<Option<Inspection>> {
        let Some(sources) = &self.0 else { return Ok(None) };
        let source =
            sources.get(&database.prefix).ok_or_else(|| unconfigured(&format!("prefix = {:?}", database.prefix)))?;
        let topics: Vec<Topic> = database.tables.iter().map(|table| table.topic.clone()).collect();
        source.inspect(Some(&topics)).map(Some)
    }
}

impl CheckedSource {
    pub fn new(settings: &SourceSettings) -> Result<Self> {
        Ok(Self { settings: settings.clone(), connect: Connect::new(&settings.connect)?, postgres: Mutex::default() })
    }

    /// Reads the connector and the tables of these topics, or all tables if `topics` is `None`.
    pub fn inspect(&self, topics: Option<&[Topic]>) -> Result<Inspection> {
        let connector = self.connector()?;
        let mut cached = self.postgres.lock();
        // After a failure the connection may be stuck in a query, so it is put back only on success.
        let postgres = match cached.take().filter(|postgres| !postgres.is_closed()) {
            Some(postgres) => postgres,
            None => Arc::new(self.log_in()?),
        };
        let catalog = SourceCatalog::read(&postgres, &connector, topics).context(&self.settings.database.address)?;
        *cached = Some(postgres.clone());
        Ok(Inspection {
            indexes_by_topic: catalog.indexes_by_topic(&self.settings.prefix),
            postgres,
            catalog,
            connector,
        })
    }

    fn connector(&self) -> Result<Connector> {
        let connector = self.connect.connector(&self.settings.prefix);
        let connector = connector.context(format_args!("Kafka Connect at {}", self.connect.url))?;
        connector_rules::unsupported(&connector).map_or(Ok(connector), |problem| Err(problem.to_error()))
    }

    fn log_in(&self) -> Result<Postgres> {
        Postgres::connect(&self.settings.database).context(&self.settings.database.address)
    }
}

impl Inspection {
    /// Returns the source table of a topic.
    pub fn table(&self, topic: &Topic) -> Option<&SourceTable> {
        self.catalog.tables.get(*self.indexes_by_topic.get(topic)?)
    }

    /// Returns true for a signal table, through which Debezium is sent commands. Debezium omits it from some snapshots.
    fn is_signal_table(&self, table: &SourceTable) -> bool {
        self.connector.signal_tables().any(|name| name == table.full_name())
    }

    /// Returns true if the table's rows are expected in its topic.
    fn is_followed(&self, table: &SourceTable) -> bool {
        table_rules::exclusion(table).is_none() && !self.is_signal_table(table)
    }

    /// Returns the connector's failure, if any. The mirror still commits the events that were sent before it.
    pub fn connector_failure(&self) -> Option<Error> {
        connector_rules::failure(&self.connector).map(|problem| problem.to_error())
    }

    fn problems<'a>(&self, tables: impl Iterator<Item = (&'a SourceTable, &'a TableRule)>) -> Vec<Problem> {
        if let Some(problem) = connector_rules::missing_slot_or_publication(&self.connector, &self.catalog) {
            return vec![problem];
        }
        let of_tables = tables
            .filter(|(table, _)| self.is_followed(table))
            .flat_map(|(table, rule)| table_rules::problems(&self.connector, &self.catalog, table, rule));
        connector_rules::problems(&self.connector, &self.catalog).into_iter().chain(of_tables).collect()
    }

    /// Returns the problems in the current settings, and stores a snapshot requirement with each affected table.
    pub fn record_problems(&self, lakehouse: &Arc<Lakehouse>, database: &Database) -> Result<Vec<Error>> {
        let found = database.tables.iter().filter_map(|captured| Some((captured, self.table(&captured.topic)?)));
        let found: Vec<(&CapturedTable, &SourceTable)> = found.filter(|(_, table)| self.is_followed(table)).collect();
        let problems = self.problems(found.iter().map(|(captured, table)| (*table, &captured.rule)));
        for (captured, table) in found {
            let need = |problem: &Problem| {
                let column = match &problem.affected {
                    AffectedTables::AllTables => None,
                    AffectedTables::Table { oid, column } if *oid == table.oid => column.clone(),
                    _ => return None,
                };
                let reason = format!("a check found that {}", problem.cause);
                Some(SnapshotRequirement {
                    column,
                    is_open: true,
                    ..SnapshotRequirement::new(reason, self.catalog.now, None)
                })
            };
            let needs: Vec<SnapshotRequirement> = problems.iter().filter_map(need).collect();
            if !needs.is_empty() {
                let mut log = TablePair::open(lakehouse, captured)?.log;
                let mut baseline = Baseline::of(&log)?;
                needs.into_iter().for_each(|need| baseline.add(need));
                baseline.store(&mut log)?;
            }
        }
        Ok(problems.iter().map(Problem::to_error).collect())
    }
}

/// Finds the `[[sources]]` of a topic's prefix.
pub fn source_of(settings: &MirrorSettings, prefix: &str) -> Result<CheckedSource> {
    match settings.sources.iter().find(|source| source.prefix == prefix) {
        Some(source) => CheckedSource::new(source),
        None => bail!(Config, "the configuration has no [[sources]] with prefix = {prefix:?}; add one"),
    }
}

/// Checks every table that the connector of each `[[sources]]` entry captures, and returns the errors by prefix.
///
/// This function blocks, so it must run on one of the runtime's blocking threads.
pub fn check_sources(settings: &MirrorSettings) -> Vec<(String, Vec<Error>)> {
    let check = |source: &SourceSettings| {
        let source = CheckedSource::new(source)?;
        let unreachable: Vec<Error> = source.connector().err().into_iter().chain(source.log_in().err()).collect();
        if !unreachable.is_empty() {
            return Ok(unreachable);
        }
        let inspection = source.inspect(None)?;
        let no_rule = TableRule::default();
        let rule_of = |table: &SourceTable| matching_rule(&settings.tables, &table.topic(&source.settings.prefix)?);
        let tables = || inspection.catalog.tables.iter();
        let problems = inspection.problems(tables().map(|table| (table, rule_of(table).unwrap_or(&no_rule))));
        let mut errors: Vec<Error> = problems.iter().map(Problem::to_error).collect();
        errors.extend(tables().filter_map(table_rules::needs_excluding).map(|problem| problem.to_error()));
        errors.extend(inspection.connector_failure());
        errors.extend(
            tables().filter(|table| inspection.is_followed(table)).find_map(|table| inspection.has_rows(table).err()),
        );
        Ok(errors)
    };
    let checked = |source: &SourceSettings| (source.prefix.clone(), check(source).unwrap_or_else(|error| vec![error]));
    settings.sources.iter().map(checked).collect()
}
