//! Checks a database's catalog and its Debezium connector for what the stream of events cannot show.
//!
//! There are two kinds of finding. A `Problem` is in the present settings, and stops the database until they change. A
//! `SnapshotNeed` is in the past: it is stored with the change log, and stops the database until a later snapshot of
//! the table is in the stream. Most problems leave such a need behind, so fixing a setting alone is not enough.
//!
//! The source is inspected after the ends of the topics have been read, so no commit has a change that came after it.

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

use self::{
    baseline::{Baseline, SnapshotNeed},
    connector::{Connect, Connector},
    problem::{Damage, Problem},
};
pub use self::{
    catalog::{SourceCatalog, SourceColumn, SourceTable},
    postgres::{LONG, Postgres, identifier},
    review::{Review, RowCounts, Verdict},
};
use super::{
    names::{CapturedTable, Database},
    table_pair::TablePair,
};
use crate::{
    iceberg::lakehouse::Lakehouse,
    settings::{Format, MirrorOptions, Settings, SourceSettings, TableRule, matching_rule},
};

/// The databases that a mirror checks, by their topics' prefix. None with `--unchecked-source`.
pub struct CheckedSources(Option<HashMap<String, CheckedSource>>);

pub struct CheckedSource {
    settings: SourceSettings,
    connect: Connect,
    /// Kept from one check to the next.
    postgres: Mutex<Option<Arc<Postgres>>>,
}

/// A database and its connector at one moment.
pub struct Inspection {
    pub postgres: Arc<Postgres>,
    pub catalog: SourceCatalog,
    connector: Connector,
    places: HashMap<Topic, usize>,
}

fn unconfigured(what: &str) -> Error {
    Error::new(Kind::Config, format!("the configuration has no [[sources]] for {what}")).with_advice(
        "Debezium's events do not show all that makes a table wrong, so give it a read-only login to the database and \
         Kafka Connect's URL there, or give --unchecked-source to go without the checks",
    )
}

impl CheckedSources {
    /// Sends no request.
    pub fn new(settings: &Settings, options: &MirrorOptions) -> Result<Self> {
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

    /// None if sources are not checked.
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

    /// Reads the tables of these topics, or all tables.
    pub fn inspect(&self, topics: Option<&[Topic]>) -> Result<Inspection> {
        let connector = self.connector()?;
        let mut kept = self.postgres.lock();
        // After a failure the connection may be stuck in a query, so it is put back only on success.
        let postgres = match kept.take().filter(|postgres| !postgres.is_closed()) {
            Some(postgres) => postgres,
            None => Arc::new(self.log_in()?),
        };
        let catalog = SourceCatalog::read(&postgres, &connector, topics).context(&self.settings.database.address)?;
        *kept = Some(postgres.clone());
        Ok(Inspection { places: catalog.places(&self.settings.prefix), postgres, catalog, connector })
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
    pub fn table(&self, topic: &Topic) -> Option<&SourceTable> {
        self.catalog.tables.get(*self.places.get(topic)?)
    }

    /// Debezium treats this table as its own, and leaves it out of some snapshots.
    fn is_signal_table(&self, table: &SourceTable) -> bool {
        self.connector.signal_tables().any(|name| name == table.full_name())
    }

    /// Whether the table's rows are expected in its topic.
    fn is_followed(&self, table: &SourceTable) -> bool {
        table_rules::exclusion(table).is_none() && !self.is_signal_table(table)
    }

    /// The connector's failure, which does not stop the mirror from committing what was sent before it.
    pub fn connector_failure(&self) -> Option<Error> {
        connector_rules::failure(&self.connector).map(|problem| problem.to_error())
    }

    fn problems<'a>(&self, tables: impl Iterator<Item = (&'a SourceTable, &'a TableRule)>) -> Vec<Problem> {
        if let Some(problem) = connector_rules::unconnected(&self.connector, &self.catalog) {
            return vec![problem];
        }
        let of_tables = tables
            .filter(|(table, _)| self.is_followed(table))
            .flat_map(|(table, rule)| table_rules::problems(&self.connector, &self.catalog, table, rule));
        connector_rules::problems(&self.connector, &self.catalog).into_iter().chain(of_tables).collect()
    }

    /// Gives the problems of the present settings, and stores the need for a snapshot with each table that they harm.
    pub fn record_problems(&self, lakehouse: &Arc<Lakehouse>, database: &Database) -> Result<Vec<Error>> {
        let found = database.tables.iter().filter_map(|captured| Some((captured, self.table(&captured.topic)?)));
        let found: Vec<(&CapturedTable, &SourceTable)> = found.filter(|(_, table)| self.is_followed(table)).collect();
        let problems = self.problems(found.iter().map(|(captured, table)| (*table, &captured.rule)));
        for (captured, table) in found {
            let need = |problem: &Problem| {
                let column = match &problem.damage {
                    Damage::AllTables => None,
                    Damage::Table { oid, column } if *oid == table.oid => column.clone(),
                    _ => return None,
                };
                let reason = format!("a check found that {}", problem.cause);
                Some(SnapshotNeed { column, is_open: true, ..SnapshotNeed::new(reason, self.catalog.now, None) })
            };
            let needs: Vec<SnapshotNeed> = problems.iter().filter_map(need).collect();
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
pub fn source_of(settings: &Settings, prefix: &str) -> Result<CheckedSource> {
    match settings.sources.iter().find(|source| source.prefix == prefix) {
        Some(source) => CheckedSource::new(source),
        None => bail!(Config, "the configuration has no [[sources]] with prefix = {prefix:?}; add one"),
    }
}

/// Tries each `[[sources]]`, and gives its prefix with what is wrong in its database and its connector.
///
/// It covers every table that the connector captures. It blocks, so it has to run on one of the runtime's blocking threads.
pub fn check_sources(settings: &Settings) -> Vec<(String, Vec<Error>)> {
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
