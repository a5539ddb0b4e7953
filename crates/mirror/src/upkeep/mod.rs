//! Keeps a table and its errors table quick to read and small to store, beside the rounds that fill them.

mod compact;
mod expire;
mod orphans;
pub mod purge;

use std::sync::Arc;

use coldlog_common::error::{Context, Result};
pub use compact::SmallFiles;
pub use orphans::orphans;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Mirror, TableName,
    board::{Failure, Stage},
    layout::FORMAT,
    plan::Plan,
    replace,
    table::Table,
};

pub const EVERY_INTERVALS: u32 = 12;
const MOST_PASSES: usize = 100;

#[derive(Clone)]
pub struct Keeper {
    mirror: Arc<Mirror>,
    name: TableName,
    small_files: Arc<Mutex<[SmallFiles; 2]>>,
}

impl Keeper {
    /// None for a database, whose rounds do their own upkeep, since they know where its rows are.
    pub fn of(mirror: &Arc<Mirror>, plan: &Plan) -> Option<Self> {
        plan.database.is_none().then(|| Self {
            mirror: mirror.clone(),
            name: plan.name.clone(),
            small_files: Arc::default(),
        })
    }

    pub async fn follow(self) {
        let mirror = &self.mirror;
        while mirror.stopping.run_until_cancelled(tokio::time::sleep(mirror.interval * EVERY_INTERVALS)).await.is_some()
        {
            if let Err(error) = self.once().await {
                tracing::warn!("{error}");
                mirror.lake.board.note_failure(&self.name, &Failure { stage: Stage::Upkeep, error });
            }
        }
    }

    /// Mirrors that share a table leave this to the first, since they would all pick the same files.
    pub async fn once(&self) -> Result<()> {
        if !self.mirror.options.share.has(0) {
            return Ok(());
        }
        let keeper = self.clone();
        self.mirror.upkeep_thread.run(move || keeper.keep()).await.context(format_args!("upkeep of {}", self.name))
    }

    fn keep(&self) -> Result<()> {
        let stopping = &self.mirror.stopping;
        for (name, small_files) in [self.name.clone(), self.name.errors()].iter().zip(&mut *self.small_files.lock()) {
            if stopping.is_cancelled() {
                break;
            }
            let Some(mut table) =
                Table::load(&self.mirror.lake, name)?.filter(|table| table.property(FORMAT).is_some())
            else {
                continue;
            };
            tidy(&mut table, small_files, stopping)?;
        }
        Ok(())
    }
}

pub fn tidy(table: &mut Table, small_files: &mut SmallFiles, stopping: &CancellationToken) -> Result<()> {
    // A merge would drop the old columns of such files, and expiry may remove the last snapshot that has them.
    if replace::has_outdated_files(table)? {
        return Ok(());
    }
    // One that fails must not keep the other from being done.
    let mut passes = (0..MOST_PASSES).map(|_| compact::pass(table, small_files, stopping));
    let compacted = passes.find(|did_work| !matches!(did_work, Ok(true))).transpose();
    expire::pass(table).and(compacted).map(drop)
}
