//! Mirrors one database: checks the source, and runs each commit cycle with the state from the previous one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::error::Kind;
use coldlog_core::control::ControlState;

use super::{
    apply::key_index::KeyStore,
    checks::CheckedSources,
    cycle::{DatabaseCycle, DatabaseSession},
    names::Database,
    scan::{probe, scanner::BlockedOffsets},
    tables::DatabaseTables,
};
use crate::{
    commit_cycle::{CycleOutcome, RecordInput},
    iceberg::lakehouse::Lakehouse,
    library_errors::is_index_damaged,
    plan::{TablePlan, planner::Planner},
    source::PartitionSurvey,
    status::{AtStage, Failure, Stage},
};

/// The shared parts that a database's commit cycle uses.
#[derive(Clone, Copy)]
pub struct DatabaseContext<'a> {
    pub input: RecordInput<'a>,
    pub lakehouse: &'a Arc<Lakehouse>,
    pub planner: &'a Planner,
    pub checked_sources: &'a CheckedSources,
    /// The time between commits.
    pub interval: Duration,
}

/// The state that a database's worker keeps between commit cycles.
#[derive(Default)]
pub struct DatabaseMirror {
    session: Option<DatabaseSession>,
    blocked: BlockedOffsets,
    /// The time of the last maintenance. It is not part of `session`, because a large row or a failure resets that.
    last_maintenance: Option<Instant>,
}

impl DatabaseMirror {
    /// Checks the source and runs one commit cycle.
    pub fn run(
        &mut self,
        context: DatabaseContext,
        plan: &TablePlan,
        database: &Database,
        survey: &PartitionSurvey,
        control: &ControlState,
    ) -> Result<CycleOutcome, Failure> {
        let DatabaseContext { input, lakehouse, planner, checked_sources, interval } = context;
        if self.session.is_none() {
            probe::refuse_foreign_topics(input, lakehouse, database, survey).at(Stage::Decode)?;
        }
        let inspection = checked_sources.inspect(database).at(Stage::Read)?;
        if let Some(inspection) = &inspection {
            let problems = inspection.record_problems(lakehouse, database);
            // Recording a problem may change the properties of tables that the session has cached.
            self.session.take_if(|_| !problems.as_ref().is_ok_and(Vec::is_empty));
            let problems = problems.at(Stage::Commit)?;
            if !problems.is_empty() {
                let failures = problems.into_iter().map(|error| Failure { stage: Stage::Read, error }).collect();
                return Ok(CycleOutcome { progress: None, is_complete: true, must_run_alone: false, failures });
            }
        }
        let mut session = match self.session.take() {
            Some(session) => session,
            None => DatabaseSession::new(DatabaseTables::open(lakehouse, &plan.name, database).at(Stage::Commit)?),
        };
        session.limit_row_memory(input.record_memory());
        let failures = inspection.iter().filter_map(|inspection| inspection.connector_failure());
        let cycle = DatabaseCycle {
            input,
            lakehouse,
            planner,
            interval,
            plan,
            database,
            inspection: inspection.as_ref(),
            session: &mut session,
            blocked: &mut self.blocked,
            last_maintenance: self.last_maintenance.get_or_insert_with(Instant::now),
            failures: failures.map(|error| Failure { stage: Stage::Read, error }).collect(),
        };
        let outcome = cycle.run(survey, control);
        self.session = Some(session).filter(|session| outcome.is_ok() && !session.is_stale);
        match outcome {
            Err(_) if input.stopping.is_cancelled() => {
                Ok(CycleOutcome { progress: None, is_complete: false, must_run_alone: false, failures: Vec::new() })
            }
            Err(Failure { stage: Stage::Write, error }) if is_index_damaged(&error) => {
                KeyStore::discard(&lakehouse.data_dir, &plan.name).at(Stage::Write)?;
                Err(error.context("the key index will be rebuilt").with_kind(Kind::Unavailable)).at(Stage::Write)
            }
            outcome => outcome,
        }
    }
}
