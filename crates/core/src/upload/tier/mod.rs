//! Archives the segments in a broker's directories, once, without the broker's help.

mod compare;
mod survey;
mod target;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use coldlog_common::{
    error::{Context, Error, Result},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{ClusterId, PartitionId, Topic, batch::NO_TIMESTAMP},
    segment::Origin,
};
use futures::{Stream, StreamExt, stream};
pub use survey::is_uncleaned;
use tokio::sync::OnceCell;

use self::target::Target;
use super::{Copied, Source, Upload, Uploader};
use crate::{
    index::{Archive, Index},
    log_dir,
    log_dir::PartitionDir,
    read::Reader,
};

pub struct Plan {
    jobs: Vec<Job>,
    /// Directories that could not be read.
    pub errors: Vec<Error>,
}

struct Job {
    dir: Arc<Dir>,
    /// The segment's place among the directory's.
    index: usize,
    size: u64,
}

struct Dir {
    found: PartitionDir,
    /// How many of its segments this run takes, and how many of those it has dealt with.
    planned: usize,
    succeeded: AtomicUsize,
    target: OnceCell<Result<Target>>,
    /// Set once readers know where the log version begins.
    begun: OnceCell<()>,
}

pub enum Tiered {
    Uploaded { bytes: u64 },
    AlreadyThere,
    AboveHighWatermark,
    Empty,
}

/// What became of one segment.
pub struct Outcome {
    pub tiered: Tiered,
    /// Set if this segment completed a log version that replaces earlier copies: the partition, and the number.
    pub new_version: Option<(PartitionId, u32)>,
}

pub struct Tier<'a> {
    pub index: &'a Index,
    pub reader: &'a Arc<Reader>,
    pub uploader: &'a Uploader,
    pub include_active: bool,
    /// Starts a log version for each compacted partition, even if it could continue the archived copies.
    pub new_log_version: bool,
    /// Told of each further stretch of the plan's bytes that is dealt with.
    pub progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Gives the topics whose policy says so.
    pub fn leave_out_disabled(&mut self, archive: &Archive) -> BTreeSet<Topic> {
        let disabled: BTreeSet<Topic> =
            self.topics().into_iter().filter(|topic| !archive.policy(topic).enabled).cloned().collect();
        self.jobs.retain(|job| !disabled.contains(&job.dir.found.id.topic));
        disabled
    }

    pub fn topics(&self) -> BTreeSet<&Topic> {
        self.jobs.iter().map(|job| &job.dir.found.id.topic).collect()
    }

    /// The partitions that have a closed segment and no committed record.
    pub fn uncommitted(&self) -> BTreeSet<&PartitionId> {
        let dirs = self.jobs.iter().filter(|job| job.size > 0).map(|job| &job.dir.found);
        dirs.filter(|dir| dir.high_watermark == Some(0)).map(|dir| &dir.id).collect()
    }

    /// The clusters that the directories name.
    pub fn clusters(&self) -> BTreeSet<&ClusterId> {
        self.jobs.iter().filter_map(|job| job.dir.found.cluster.as_ref()).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.jobs.iter().map(|job| job.size).sum()
    }
}

impl Tier<'_> {
    pub async fn plan(&self, paths: Vec<PathBuf>) -> Result<Plan> {
        let (dirs, errors) = blocking(move || Ok(log_dir::discover(&paths))).await?;
        let mut jobs = Vec::new();
        for found in dirs {
            let planned = found.segments.len().saturating_sub(usize::from(!self.include_active));
            let (succeeded, target, begun) = Default::default();
            let dir = Arc::new(Dir { found, planned, succeeded, target, begun });
            jobs.extend((0..planned).map(|index| Job {
                dir: dir.clone(),
                index,
                size: dir.found.segments[index].size,
            }));
        }
        Ok(Plan { jobs, errors })
    }

    /// One result for each segment. A failure is that segment's alone.
    pub fn run(&self, plan: Plan) -> impl Stream<Item = Result<Outcome>> {
        let run = move |job: Job| async move {
            let reported = Arc::new(AtomicU64::new(0));
            let progress = self.progress.clone();
            let report = move |done: u64| progress(done.saturating_sub(reported.fetch_max(done, Ordering::Relaxed)));
            let tiered = self.tier(&job, report.clone()).await;
            report(job.size);
            Ok(Outcome { tiered: tiered?, new_version: self.finish(&job.dir).await? })
        };
        stream::iter(plan.jobs).map(run).buffer_unordered(self.uploader.settings.slots)
    }

    async fn tier(&self, job: &Job, report: impl Fn(u64) + Send + Sync + 'static) -> Result<Tiered> {
        // A long run has to see a pause, or a new key, as a sidecar would.
        self.uploader.control.current().await?;
        let dir = job.dir.clone();
        let index = job.index;
        let survey = blocking(move || survey::survey(&dir.found, index)).await?;
        if survey.held_back && (!self.include_active || survey.size == 0) {
            return Ok(Tiered::AboveHighWatermark);
        }
        let found = &job.dir.found;
        let base_offset = survey.base_offset;
        let has_offsets = survey.end_offset > base_offset;
        let Some(last) = survey.epochs.last().filter(|_| has_offsets) else { return Ok(Tiered::Empty) };
        let path = found.file(base_offset, "log");
        let partition = self.index.partition(&found.id);
        let target = job.dir.target.get_or_init(|| self.target(&job.dir, &partition)).await;
        let target = target.as_ref().map_err(Error::clone).context(path.display())?;
        let offsets = target.start_of(base_offset)?..survey.end_offset;
        if offsets.is_empty() {
            return Ok(Tiered::AlreadyThere);
        }
        let key = target.key(found, offsets, last.epoch);
        if self.is_there(found, target, &key, &survey).await.context(path.display())? {
            return Ok(Tiered::AlreadyThere);
        }
        if !target.replaces_copies() {
            self.uploader.control.check_not_paused(&found.id.topic)?;
            job.dir.begun.get_or_try_init(|| target.record_version(&partition, false)).await.context(&found.id)?;
        }
        let dir = job.dir.clone();
        let (description, source) = blocking(move || {
            let description = survey::describe(&dir.found, base_offset, key.offsets(), &survey.epochs)?;
            if key.start == base_offset {
                return Ok((description, Source::file(survey.file, &path, survey.size)));
            }
            let cut = survey::cut_at(&survey.file, base_offset, key.start).context(path.display())?;
            Ok((description, Source::spliced(cut.head, survey.file, &path, cut.position..survey.size)))
        })
        .await?;
        let bytes = source.as_ref().map_or(0, Source::size);
        let upload = Upload {
            partition,
            key,
            origin: Origin::Tier,
            cluster: found.cluster.clone(),
            log_start: None,
            description,
            max_timestamp: NO_TIMESTAMP,
            leader_epoch: None,
            compacted: found.compacted,
        };
        let source = source.map(|source| source.reporting_to(report));
        match self.uploader.copy(&upload, source).await.map_err(|failure| failure.error)? {
            Copied::Stored => Ok(Tiered::Uploaded { bytes }),
            Copied::Unneeded => Ok(Tiered::AlreadyThere),
        }
    }

    /// Counts a segment that has succeeded. After the directory's last one, readers switch to its log version.
    async fn finish(&self, dir: &Dir) -> Result<Option<(PartitionId, u32)>> {
        let is_last = dir.succeeded.fetch_add(1, Ordering::Relaxed) + 1 == dir.planned;
        match dir.target.get() {
            Some(Ok(target)) if is_last && target.is_partial() => {
                let id = &dir.found.id;
                target.record_version(&self.index.partition(id), true).await.context(id)?;
                Ok(target.replaces_copies().then(|| (id.clone(), target.version.number)))
            }
            _ => Ok(None),
        }
    }
}
