//! Keeps tables equal to a database, from Debezium's topics. docs/debezium.md is its reference.
//!
//! Each partition is read twice. `scan` notes where transactions and snapshots lie, `cut` chooses a place where all
//! the tables are consistent, and `ingest` reads up to it into their change logs. So no row waits in memory, however
//! large its transaction. `apply` later takes each log into its current state.
//!
//! Positions are part of each commit, as for any mirrored table. An event that cannot be logged bars its partition:
//! all before its transaction is committed, and only new settings or a later snapshot lead past it.
//!
//! What the events cannot show is found by `checks`, which asks the database and Kafka Connect before each round.

mod ambiguity;
mod apply;
pub mod checks;
mod compare;
mod cut;
mod event;
pub mod feed;
mod ingest;
mod journal;
mod key;
mod keys;
mod lane;
mod live_keys;
pub mod marks;
mod member;
mod meta;
mod names;
mod nested_arrays;
mod places;
mod probe;
mod reload;
mod round;
mod scan;
mod scribe;
mod shape;
mod sieve;
mod stall;
mod tables;
mod toast;
mod transactions;
mod view;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use coldlog_common::error::{Error, Kind};
use coldlog_core::control::State;
use coldlog_format::kafka::PartitionId;
pub use compare::{Comparison, DifferenceKind, compare};
pub use names::{Database, plans};
pub use sieve::Sieve;
pub use view::live_view;

use self::{
    keys::Keys,
    round::{Round, Session},
    tables::Tables,
};
use super::{
    Mirror,
    board::{At, Failure, Stage},
    plan::Plan,
    round::Outcome,
    source::Survey,
};

const APPLY_INTERVAL: Duration = Duration::from_secs(60);

/// Records that were found not to fit, by partition and offset.
type Bars = HashMap<PartitionId, BTreeMap<i64, Error>>;

/// What a database's worker keeps between rounds.
#[derive(Default)]
pub struct Memory {
    session: Option<Session>,
    bars: Bars,
}

fn apply_interval(mirror: &Mirror) -> Duration {
    mirror.options.apply_interval.unwrap_or(APPLY_INTERVAL)
}

impl Memory {
    pub fn run(
        &mut self,
        mirror: &Mirror,
        plan: &Plan,
        database: &Database,
        survey: &Survey,
        changes: &State,
    ) -> Result<Outcome, Failure> {
        if self.session.is_none() {
            probe::refuse_foreign_topics(mirror, database, survey).at(Stage::Decode)?;
        }
        let inspection = mirror.checked_sources.inspect(database).at(Stage::Read)?;
        if let Some(inspection) = &inspection {
            let problems = inspection.record_problems(&mirror.lake, database);
            // It may have changed the properties of tables that the session has read.
            self.session.take_if(|_| !problems.as_ref().is_ok_and(Vec::is_empty));
            let problems = problems.at(Stage::Commit)?;
            if !problems.is_empty() {
                let failures = problems.into_iter().map(|error| Failure { stage: Stage::Read, error }).collect();
                return Ok(Outcome { progress: None, is_complete: true, failures });
            }
        }
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::new(Tables::open(mirror, &plan.name, database).at(Stage::Commit)?),
        };
        let failures = inspection.iter().filter_map(|inspection| inspection.connector_failure());
        let round = Round {
            mirror,
            plan,
            database,
            inspection: inspection.as_ref(),
            session: &mut session,
            bars: &mut self.bars,
            failures: failures.map(|error| Failure { stage: Stage::Read, error }).collect(),
        };
        let outcome = round.run(survey, changes);
        self.session = Some(session).filter(|session| outcome.is_ok() && !session.is_stale);
        match outcome {
            Err(_) if mirror.stopping.is_cancelled() => {
                Ok(Outcome { progress: None, is_complete: false, failures: Vec::new() })
            }
            Err(Failure { stage: Stage::Write, error }) if error.is_damage_in_local_index() => {
                Keys::discard(&mirror.lake.data_dir, &plan.name).at(Stage::Write)?;
                Err(error.context("the key index will be built again").with_kind(Kind::Unavailable)).at(Stage::Write)
            }
            outcome => outcome,
        }
    }
}
