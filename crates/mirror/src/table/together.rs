//! Adds a snapshot to each of several tables, in one commit.
//!
//! There is one try, from the versions that the tables were read at: what such a change holds depends on all of them.

use std::time::Instant;

use coldlog_common::error::{Context, Result};

use super::{Change, Litter, Table};
use crate::progress::Progress;

pub struct Step<'a> {
    pub table: &'a mut Table,
    pub change: Change,
    pub progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Published {
    Yes,
    /// It took effect, and another writer has committed since.
    Overtaken,
    /// Another writer committed first.
    Beaten,
}

/// The last step's table stands for them all in the metrics.
pub fn publish_together(mut steps: Vec<Step>) -> Result<Published> {
    let Some((lake, name)) = steps.last().map(|step| (step.table.lake.clone(), step.table.name.clone())) else {
        return Ok(Published::Yes);
    };
    let mut proposals = Vec::new();
    for Step { table, change, progress } in &mut steps {
        let mut list = Litter::new(table.files());
        proposals.push(table.proposal(change, table.current_manifests()?, std::mem::take(progress), &mut list)?);
        change.litter.absorb(list);
    }
    let parents: Vec<_> = steps.iter().map(|step| step.table.metadata().current_snapshot_id()).collect();
    let files: Vec<_> = steps.iter().map(|step| step.table.version.metadata_file.clone()).collect();
    let commits: Vec<_> = steps.iter().zip(&proposals).map(|(step, proposal)| step.table.commit_of(proposal)).collect();
    let began = Instant::now();
    let outcome = lake.catalog.commit(&commits);
    lake.board.note_commit(&name, began.elapsed(), outcome.as_ref().err());
    let is_in = |step: &Step| step.table.metadata().snapshot_by_id(step.change.snapshot_id).is_some();
    let (outcome, is_dead) = match outcome.context(format_args!("cannot commit to {name}")) {
        Ok(versions) => {
            steps.iter_mut().zip(versions).for_each(|(step, version)| step.table.adopt(version));
            (Ok(Published::Yes), false)
        }
        Err(error) if steps.iter_mut().try_for_each(|step| step.table.reload()).is_err() => (Err(error), false),
        Err(_) if steps.iter().all(is_in) => (Ok(Published::Yes), false),
        Err(error) => {
            let mut places = steps.iter().zip(&parents);
            let is_dead = !error.is_transient()
                && places.all(|(step, parent)| step.table.rules_out(step.change.snapshot_id, *parent));
            let has_moved = steps.iter().zip(&files).any(|(step, file)| step.table.version.metadata_file != *file);
            (if has_moved { Ok(Published::Beaten) } else { Err(error) }, is_dead)
        }
    };
    let is_newest =
        steps.iter().all(|step| step.table.metadata().current_snapshot_id() == Some(step.change.snapshot_id));
    steps.into_iter().filter(|_| !is_dead).for_each(|step| step.change.litter.keep());
    outcome.map(|published| if published == Published::Yes && !is_newest { Published::Overtaken } else { published })
}
