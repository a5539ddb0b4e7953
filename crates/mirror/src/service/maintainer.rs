//! Schedules the maintenance of one table and its dead-letter table.

use std::sync::Arc;

use coldlog_common::error::{Context, Result};
use parking_lot::Mutex;

use super::Mirror;
use crate::{
    iceberg::{catalog::TableName, layout::FORMAT, table::Table},
    maintenance::{MAINTENANCE_PERIOD_IN_INTERVALS, SmallFiles, compact_and_expire},
    plan::TablePlan,
    status::{Failure, Stage},
};

/// The task that compacts a table and its dead-letter table and expires their snapshots.
#[derive(Clone)]
pub struct Maintainer {
    mirror: Arc<Mirror>,
    name: TableName,
    small_files: Arc<Mutex<[SmallFiles; 2]>>,
}

impl Maintainer {
    /// Creates the plan's maintainer, or returns None for a Debezium database. A database's commit cycles do their own
    /// maintenance, because they track where each row is.
    pub fn of(mirror: &Arc<Mirror>, plan: &TablePlan) -> Option<Self> {
        plan.database.is_none().then(|| Self {
            mirror: mirror.clone(),
            name: plan.name.clone(),
            small_files: Arc::default(),
        })
    }

    /// Runs maintenance periodically until the mirror stops.
    pub async fn follow(self) {
        let mirror = &self.mirror;
        while mirror
            .stopping
            .run_until_cancelled(tokio::time::sleep(mirror.interval * MAINTENANCE_PERIOD_IN_INTERVALS))
            .await
            .is_some()
        {
            if let Err(error) = self.once().await {
                tracing::warn!("{error}");
                mirror.lakehouse.status.note_failure(&self.name, &Failure { stage: Stage::Maintenance, error });
            }
        }
    }

    /// Runs maintenance once. If several mirrors share a table, only the mirror with the first share maintains it,
    /// because they would all pick the same files.
    pub async fn once(&self) -> Result<()> {
        if !self.mirror.options.share.has(0) {
            return Ok(());
        }
        let maintainer = self.clone();
        self.mirror
            .maintenance_pool
            .run(move || maintainer.maintain_tables())
            .await
            .context(format_args!("maintenance of {}", self.name))
    }

    fn maintain_tables(&self) -> Result<()> {
        let stopping = &self.mirror.stopping;
        for (name, small_files) in
            [self.name.clone(), self.name.dead_letter_table()].iter().zip(&mut *self.small_files.lock())
        {
            if stopping.is_cancelled() {
                break;
            }
            let Some(mut table) =
                Table::load(&self.mirror.lakehouse, name)?.filter(|table| table.property(FORMAT).is_some())
            else {
                continue;
            };
            compact_and_expire(&mut table, small_files, stopping)?;
        }
        Ok(())
    }
}
