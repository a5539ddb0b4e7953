//! A database's tables, and the commits that move them together.

use std::time::Instant;

use coldlog_common::{
    error::{Error, Result, bail},
    runtime,
};

use super::{
    apply_interval,
    checks::Inspection,
    cut::Cut,
    ingest::{self, Halt},
    journal::Journal,
    keys::Keys,
    lane::{Lane, Origin, What},
    marks::Batch,
    member::Member,
    meta,
    names::Database,
};
use crate::{
    Mirror, TableName,
    board::Counts,
    progress::{Position, Progress},
    table::{Change, Published, Step, Table, publish_together},
    upkeep,
    upkeep::{SmallFiles, purge},
};

/// As they were last read or committed. Every commit is fenced on that.
pub struct Tables {
    pub members: Vec<Member>,
    pub meta: Option<(Table, SmallFiles)>,
    pub keys: Keys,
}

/// For one member's log, or for its state.
type Part = Option<(Change, Progress)>;

impl Tables {
    pub fn open(mirror: &Mirror, name: &TableName, database: &Database) -> Result<Self> {
        let lake = &mirror.lake;
        if database.meta.is_some() && !lake.catalog.commits_several()? {
            bail!(
                Config,
                "the catalog cannot commit several tables at once; give --per-table, and each advances by itself"
            );
        }
        let keys = Keys::open(&lake.data_dir, name)?;
        // First, so that a rival's commit after it cannot go unnoticed.
        let meta = database.meta.as_ref().map(|name| meta::open(lake, name, &database.prefix)).transpose()?;
        let members = database.tables.iter().map(|table| Member::open(lake, table)).collect::<Result<_>>()?;
        Ok(Self { members, meta: meta.map(|meta| (meta, SmallFiles::default())), keys })
    }

    /// The meta log's has the positions in Debezium's own topics.
    pub fn progress_of(&self, origin: &Origin) -> Result<Progress> {
        match (origin, &self.meta) {
            (Origin::Table(at), _) => Progress::of(&self.members[*at].log),
            (_, Some((meta, _))) => Progress::of(meta),
            _ => Ok(Progress::default()),
        }
    }

    /// Commits what the cut takes to the change logs. Gives each lane's new position, unless a rival came first.
    pub fn log(
        &mut self,
        mirror: &Mirror,
        database: &Database,
        lanes: &[Lane],
        cut: &Cut,
        inspection: Option<&Inspection>,
    ) -> Result<(Published, Vec<Position>, Counts), Halt> {
        let (mut positions, mut counts): (Vec<Position>, _) =
            (lanes.iter().map(|lane| lane.start.clone()).collect(), Counts::default());
        let mut parts: Vec<Part> = Vec::new();
        for (at, (member, table)) in self.members.iter_mut().zip(&database.tables).enumerate() {
            let has_runs =
                lanes.iter().zip(&cut.taken).any(|(lane, taken)| lane.origin == Origin::Table(at) && *taken > 0);
            let is_loaded = cut.reload.as_ref().is_some_and(|reload| reload.tables.contains_key(&at));
            if !has_runs && !is_loaded && ingest::drops(lanes, cut, at).is_empty() {
                parts.push(None);
                continue;
            }
            let mut progress = Progress::of(&member.log)?;
            let source =
                inspection.and_then(|inspection| Some((&*inspection.postgres, inspection.table(&table.topic)?)));
            let ingested = ingest::run(mirror, lanes, cut, at, &table.rule, source, Journal::new(member, &self.keys)?)?;
            for (lane, mut position) in ingested.positions {
                position.epochs = lanes[lane].extent.read_epochs.before(position.next);
                progress.set(&lanes[lane].extent.id, position.clone());
                positions[lane] = position;
            }
            progress.logged = Some(ingested.logged);
            counts.add(ingested.counts);
            parts.push(Some((ingested.change, progress)));
        }
        let mut progress = self.progress_of(&Origin::Transactions)?;
        let whole = cut.reload.as_ref().map(|reload| reload.snapshot).filter(|snapshot| !snapshot.is_ahead);
        for (at, lane) in lanes.iter().enumerate().filter(|(_, lane)| !matches!(lane.origin, Origin::Table(_))) {
            let mut sieve = lane.start.sieve.clone().unwrap_or_default();
            for run in lane.runs.range(..cut.taken[at]).filter(|run| !matches!(run.what, What::Free)) {
                sieve.admit(&run.mark)?;
            }
            whole.iter().for_each(|snapshot| sieve.begin_again(snapshot));
            positions[at] = Position::sifted(lane.offset_of(cut.taken[at]), sieve);
            positions[at].epochs = lane.extent.read_epochs.before(positions[at].next);
            progress.set(&lane.extent.id, positions[at].clone());
        }
        progress.batch.get_or_insert_default().pass(cut, whole);
        Ok((publish(&mut self.members, &mut self.meta, parts, progress, false)?, positions, counts))
    }

    /// Brings every current state to its log's end, if one of them is due and the logs are even.
    pub fn apply(&mut self, mirror: &Mirror, name: &TableName, is_forced: bool, is_drained: bool) -> Result<Published> {
        let began = Instant::now();
        let mut is_due = is_forced;
        let mut last_ms = 0;
        let mut changes = 0;
        let mut behind = Vec::new();
        for member in &self.members {
            // Until then, the live view would not have the source's columns.
            let is_reshaped = member.new_state_schema()?.is_some();
            (is_due, last_ms) = (is_due || is_reshaped, last_ms.max(member.applied()?.at_ms));
            let unapplied = member.unapplied()?;
            changes += unapplied;
            behind.push(is_reshaped || unapplied > 0);
        }
        is_due |= u128::from(runtime::now_ms().abs_diff(last_ms)) >= apply_interval(mirror).as_millis();
        let mut progress = self.progress_of(&Origin::Transactions)?;
        let batch = progress.batch.get_or_insert_default();
        if !is_due || !behind.contains(&true) || batch.uneven_until_us.is_some() && !is_drained {
            return Ok(Published::Yes);
        }
        (batch.applied_lsn, batch.uneven_until_us) = (batch.lsn, None);
        let Self { members, meta, keys } = self;
        keys.begin()?;
        let parts = members
            .iter_mut()
            .zip(behind)
            .map(|(member, is_behind)| is_behind.then(|| member.apply(keys, &mirror.stopping)).transpose());
        let parts = parts.collect::<Result<_>>()?;
        let published = publish(members, meta, parts, progress, true)?;
        if published != Published::Beaten {
            keys.commit()?;
            tracing::info!(table = %name, changes, seconds = began.elapsed().as_secs_f64(), "applied");
        }
        Ok(published)
    }

    /// Gives whether no other mirror has moved them.
    pub fn keep(&mut self, mirror: &Mirror, errors: &mut Vec<Error>) -> Result<bool> {
        let stopping = &mirror.stopping;
        let mut is_unmoved = true;
        let mut keep = |table: &mut Table, small_files: &mut SmallFiles, has_deletes: bool| {
            let before = Progress::of(table)?;
            table.reload()?;
            if !stopping.is_cancelled() {
                errors.extend(has_deletes.then(|| purge::pass(table, stopping).err()).flatten());
                errors.extend(upkeep::tidy(table, small_files, stopping).err());
            }
            is_unmoved &= Progress::of(table)?.is_as_far_as(&before);
            Result::<()>::Ok(())
        };
        for member in &mut self.members {
            let Member { log, state, small_files: [of_log, of_state], .. } = member;
            keep(log, of_log, false).and_then(|()| keep(state, of_state, true))?;
            member.forget_expired()?;
        }
        self.meta.iter_mut().try_for_each(|(meta, small_files)| keep(meta, small_files, false))?;
        Ok(is_unmoved)
    }
}

/// The meta log comes last, for a catalog that checks all the tables and then commits them in turn.
fn publish(
    members: &mut [Member],
    meta: &mut Option<(Table, SmallFiles)>,
    parts: Vec<Part>,
    mut progress: Progress,
    is_apply: bool,
) -> Result<Published> {
    let mut steps = Vec::new();
    let mut snapshots = Vec::new();
    for (Member { log, state, .. }, part) in members.iter_mut().zip(parts) {
        let (table, other) = if is_apply { (state, log) } else { (log, state) };
        let id = part.as_ref().map(|(change, _)| change.snapshot_id).or(table.metadata().current_snapshot_id());
        snapshots.extend([(table.name.clone(), id), (other.name.clone(), other.metadata().current_snapshot_id())]);
        steps.extend(part.map(|(change, progress)| Step { table, change, progress }));
    }
    if let Some((table, _)) = meta {
        let batch: &mut Batch = progress.batch.get_or_insert_default();
        batch.number += 1;
        snapshots.sort();
        let snapshots = snapshots.iter().filter_map(|(name, id)| Some((name, (*id)?)));
        let change = meta::entry(table, batch, if is_apply { "apply" } else { "log" }, snapshots)?;
        steps.push(Step { table, change, progress });
    }
    publish_together(steps)
}
