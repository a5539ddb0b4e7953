//! Archives the segments in a broker's directories, once, without the broker's help.

mod compare;
mod survey;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use futures::{Stream, StreamExt, stream};

use self::{compare::Before, survey::Survey};
use super::{Copied, Source, Upload, Uploader, derived_key};
use crate::{
    ambient::blocking,
    error::{About, Error, Result},
    index::{Archive, Index},
    kafka::{Topic, batch::NO_TIMESTAMP},
    log_dir::{self, PartitionDir, SegmentFile},
    read::Reader,
    segment::Origin,
};

pub struct Plan {
    jobs: Vec<Job>,
    /// Directories that could not be read.
    pub errors: Vec<Error>,
}

struct Job {
    dir: Arc<Dir>,
    base_offset: i64,
    next_base_offset: Option<i64>,
    size: u64,
}

struct Dir {
    found: PartitionDir,
    /// The archive before this run.
    before: tokio::sync::OnceCell<Result<Arc<Before>>>,
}

pub enum Tiered {
    Uploaded { bytes: u64 },
    AlreadyThere,
    AboveHighWatermark,
    Empty,
}

pub struct Tier<'a> {
    pub index: &'a Index,
    pub reader: &'a Arc<Reader>,
    pub uploader: &'a Uploader,
    pub include_active: bool,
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

    pub fn bytes(&self) -> u64 {
        self.jobs.iter().map(|job| job.size).sum()
    }
}

impl Tier<'_> {
    pub async fn plan(&self, paths: Vec<PathBuf>) -> Result<Plan> {
        let (dirs, errors) = blocking(move || Ok(log_dir::discover(&paths))).await?;
        let mut jobs = Vec::new();
        for found in dirs {
            let dir = Arc::new(Dir { found, before: Default::default() });
            for (at, &SegmentFile { base_offset, size, .. }) in dir.found.segments.iter().enumerate() {
                let next_base_offset = dir.found.segments.get(at + 1).map(|next| next.base_offset);
                if next_base_offset.is_some() || self.include_active {
                    jobs.push(Job { dir: dir.clone(), base_offset, next_base_offset, size });
                }
            }
        }
        Ok(Plan { jobs, errors })
    }

    /// One result for each segment. A failure is that segment's alone.
    pub fn run(&self, plan: Plan) -> impl Stream<Item = Result<Tiered>> {
        let run = move |job: Job| async move {
            let (reported, progress) = (Arc::new(AtomicU64::new(0)), self.progress.clone());
            let report = move |done: u64| progress(done.saturating_sub(reported.fetch_max(done, Ordering::Relaxed)));
            let tiered = self.tier(&job, report.clone()).await;
            report(job.size);
            tiered
        };
        stream::iter(plan.jobs).map(run).buffer_unordered(self.uploader.settings.slots)
    }

    async fn tier(&self, job: &Job, report: impl Fn(u64) + Send + Sync + 'static) -> Result<Tiered> {
        // A long run has to see a pause, or a new key, as a sidecar would.
        self.uploader.control.current().await?;
        let (dir, base_offset, next_base_offset) = (job.dir.clone(), job.base_offset, job.next_base_offset);
        let survey = blocking(move || survey::survey(&dir.found, base_offset, next_base_offset)).await?;
        if survey.held_back && (!self.include_active || survey.size == 0) {
            return Ok(Tiered::AboveHighWatermark);
        }
        let found = &job.dir.found;
        let has_offsets = survey.end_offset > base_offset;
        let Some(last) = survey.epochs.last().filter(|_| has_offsets) else { return Ok(Tiered::Empty) };
        let (path, partition) = (found.file(base_offset, "log"), self.index.partition(&found.id));
        let key = derived_key(&found.id, base_offset..survey.end_offset, last.epoch);
        if self.is_there(&job.dir, &partition, &key, &survey).await.about(path.display())? {
            return Ok(Tiered::AlreadyThere);
        }
        let (dir, Survey { file, size, epochs, .. }) = (job.dir.clone(), survey);
        let description = blocking(move || survey::describe(&dir.found, base_offset, key.end, epochs)).await?;
        let (origin, max_timestamp) = (Origin::Tier, NO_TIMESTAMP);
        let upload = Upload {
            partition,
            key,
            origin,
            description,
            max_timestamp,
            leader_epoch: None,
            compacted: found.compacted,
        };
        let source = Source::file(file, &path, size).map(|source| source.reporting_to(report));
        match self.uploader.copy(&upload, source).await.map_err(|failure| failure.error)? {
            Copied::Stored => Ok(Tiered::Uploaded { bytes: size }),
            Copied::Unneeded => Ok(Tiered::AlreadyThere),
        }
    }
}
