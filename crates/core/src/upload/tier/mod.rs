//! Implements `coldlog tier`, which uploads the segments in a broker's log directories without the broker's help.
//!
//! Each segment goes through the [`Uploader`], with its write order, and fails independently of the others. If the
//! segments form a new log version that replaces earlier copies, the version is recorded last, so readers switch to it
//! only when it is complete. A run that fails, is cancelled or crashes can be repeated, and skips the segments that are
//! already archived.

mod compare;
mod inspect;
mod version_plan;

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
    kafka::{ClusterId, Offset, PartitionId, Topic, batch::NO_TIMESTAMP},
    segment::Origin,
};
use futures::{Stream, StreamExt, stream};
pub use inspect::is_uncleaned;
use tokio::sync::OnceCell;

use self::version_plan::VersionPlan;
use super::{LogSource, UploadOutcome, UploadRequest, Uploader};
use crate::{
    index::{Archive, Index},
    log_dir,
    log_dir::PartitionDir,
    read::Reader,
};

/// The segments that a run will process.
pub struct TierPlan {
    jobs: Vec<SegmentJob>,
    /// The errors of the directories that could not be read.
    pub errors: Vec<Error>,
}

/// One segment to process.
struct SegmentJob {
    dir: Arc<DirectoryState>,
    /// The segment's position in its directory.
    index: usize,
    size: u64,
}

/// The state that the jobs of one partition directory share.
struct DirectoryState {
    listing: PartitionDir,
    /// The number of segments that this run processes, counted from the oldest.
    planned: usize,
    /// The number of segments that were processed without an error.
    succeeded: AtomicUsize,
    /// The directory's log version and segment starts. The first job that needs them computes them.
    version_plan: OnceCell<Result<VersionPlan>>,
    /// Set once the start of the log version has been recorded.
    start_recorded: OnceCell<()>,
}

/// The result of processing one segment.
pub enum SegmentResult {
    /// The segment was uploaded.
    Uploaded {
        /// The size of the uploaded log, before compression.
        bytes: u64,
    },
    /// The archive already has the segment's offsets, or they were deleted or trimmed.
    AlreadyArchived,
    /// The segment was skipped, because it has records at or above the high watermark.
    AboveHighWatermark,
    /// The segment covers no offsets.
    Empty,
}

/// The result of one segment, and its effect on the partition.
pub struct SegmentOutcome {
    /// The segment's result.
    pub result: SegmentResult,
    /// Set if this segment completed a log version that replaces earlier copies.
    pub new_version: Option<NewLogVersion>,
}

/// A log version that readers have just switched to.
pub struct NewLogVersion {
    /// The partition that has the new version.
    pub partition: PartitionId,
    /// The version's number.
    pub number: u32,
}

/// Plans and runs the upload of partition directories.
pub struct Tier<'a> {
    /// The archive's index.
    pub index: &'a Index,
    /// Reads archived records, to compare them with the files.
    pub reader: &'a Arc<Reader>,
    /// Uploads each segment.
    pub uploader: &'a Uploader,
    /// If true, each partition's active segment is uploaded too, up to the high watermark.
    pub include_active: bool,
    /// If true, each compacted partition starts a new log version, even if it could continue the archived copies.
    pub new_log_version: bool,
    /// Called as the run advances, with the number of bytes that were uploaded or skipped since the previous call.
    pub progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl TierPlan {
    /// Returns true if the plan has no segments.
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Removes the topics whose policy has `enabled = false` from the plan, and returns them.
    pub fn remove_disabled_topics(&mut self, archive: &Archive) -> BTreeSet<Topic> {
        let disabled: BTreeSet<Topic> =
            self.topics().into_iter().filter(|topic| !archive.setup.policy(topic).enabled).cloned().collect();
        self.jobs.retain(|job| !disabled.contains(&job.dir.listing.id.topic));
        disabled
    }

    /// Returns the topics in the plan.
    pub fn topics(&self) -> BTreeSet<&Topic> {
        self.jobs.iter().map(|job| &job.dir.listing.id.topic).collect()
    }

    /// Returns the partitions that have records to upload, but whose high watermark is 0.
    pub fn uncommitted(&self) -> BTreeSet<&PartitionId> {
        let dirs = self.jobs.iter().filter(|job| job.size > 0).map(|job| &job.dir.listing);
        dirs.filter(|dir| dir.high_watermark == Some(Offset::ZERO)).map(|dir| &dir.id).collect()
    }

    /// Returns the cluster ids that the log directories contain.
    pub fn clusters(&self) -> BTreeSet<&ClusterId> {
        self.jobs.iter().filter_map(|job| job.dir.listing.cluster.as_ref()).collect()
    }

    /// Returns the total size of the plan's segment files.
    pub fn bytes(&self) -> u64 {
        self.jobs.iter().map(|job| job.size).sum()
    }
}

impl Tier<'_> {
    /// Lists the segments in these log directories or partition directories.
    pub async fn plan(&self, paths: Vec<PathBuf>) -> Result<TierPlan> {
        let (dirs, errors) = blocking(move || Ok(log_dir::discover(&paths))).await?;
        let mut jobs = Vec::new();
        for listing in dirs {
            let planned = listing.segments.len().saturating_sub(usize::from(!self.include_active));
            let dir = Arc::new(DirectoryState {
                listing,
                planned,
                succeeded: AtomicUsize::new(0),
                version_plan: OnceCell::new(),
                start_recorded: OnceCell::new(),
            });
            jobs.extend((0..planned).map(|index| SegmentJob {
                dir: dir.clone(),
                index,
                size: dir.listing.segments[index].size,
            }));
        }
        Ok(TierPlan { jobs, errors })
    }

    /// Processes the plan, and returns one result for each segment. A failure affects only its own segment.
    pub fn run(&self, plan: TierPlan) -> impl Stream<Item = Result<SegmentOutcome>> {
        let run = move |job: SegmentJob| async move {
            let reported = Arc::new(AtomicU64::new(0));
            let progress = self.progress.clone();
            let report = move |done: u64| progress(done.saturating_sub(reported.fetch_max(done, Ordering::Relaxed)));
            let result = self.upload_segment(&job, report.clone()).await;
            report(job.size);
            Ok(SegmentOutcome { result: result?, new_version: self.finish(&job.dir).await? })
        };
        stream::iter(plan.jobs).map(run).buffer_unordered(self.uploader.settings.slots)
    }

    async fn upload_segment(
        &self,
        job: &SegmentJob,
        report: impl Fn(u64) + Send + Sync + 'static,
    ) -> Result<SegmentResult> {
        // A long run must notice a pause or a new key, as a sidecar does.
        self.uploader.control.recent_state().await?;
        let dir = job.dir.clone();
        let index = job.index;
        let segment_info = blocking(move || inspect::inspect_segment(&dir.listing, index)).await?;
        if segment_info.exceeds_limit && (!self.include_active || segment_info.size == 0) {
            return Ok(SegmentResult::AboveHighWatermark);
        }
        let listing = &job.dir.listing;
        let base_offset = segment_info.base_offset;
        let has_offsets = segment_info.end_offset > base_offset;
        let Some(last) = segment_info.epochs.last().filter(|_| has_offsets) else { return Ok(SegmentResult::Empty) };
        let path = listing.file(base_offset, "log");
        let partition = self.index.partition(&listing.id);
        let version_plan = job.dir.version_plan.get_or_init(|| self.plan_version(&job.dir, &partition)).await;
        let version_plan = version_plan.as_ref().map_err(Error::clone).context(path.display())?;
        let offsets = version_plan.start_of(base_offset)?..segment_info.end_offset;
        if offsets.is_empty() {
            return Ok(SegmentResult::AlreadyArchived);
        }
        let key = version_plan.key(listing, offsets, last.epoch);
        if self.is_archived(listing, version_plan, &key, &segment_info).await.context(path.display())? {
            return Ok(SegmentResult::AlreadyArchived);
        }
        if !version_plan.replaces_copies() {
            self.uploader.control.check_not_paused(&listing.id.topic)?;
            job.dir
                .start_recorded
                .get_or_try_init(|| version_plan.record_version(&partition, false))
                .await
                .context(&listing.id)?;
        }
        let dir = job.dir.clone();
        let (description, source) = blocking(move || {
            let description = inspect::describe(&dir.listing, base_offset, key.offsets(), &segment_info.epochs)?;
            if key.start == base_offset {
                return Ok((description, LogSource::file(segment_info.file, &path, segment_info.size)));
            }
            let split =
                inspect::find_split_point(&segment_info.file, base_offset, key.start).context(path.display())?;
            Ok((
                description,
                LogSource::spliced(split.head, segment_info.file, &path, split.position..segment_info.size),
            ))
        })
        .await?;
        let bytes = source.as_ref().map_or(0, LogSource::size);
        let upload = UploadRequest {
            partition,
            key,
            origin: Origin::Tier,
            cluster: listing.cluster.clone(),
            log_start: None,
            description,
            max_timestamp: NO_TIMESTAMP,
            leader_epoch: None,
            compacted: listing.compacted,
        };
        let source = source.map(|source| source.reporting_to(report));
        match self.uploader.copy(&upload, source).await.map_err(|failure| failure.error)? {
            UploadOutcome::Stored => Ok(SegmentResult::Uploaded { bytes }),
            UploadOutcome::Skipped => Ok(SegmentResult::AlreadyArchived),
        }
    }

    /// Counts a successful segment. After the directory's last one, records that its log version is complete.
    async fn finish(&self, dir: &DirectoryState) -> Result<Option<NewLogVersion>> {
        let is_last = dir.succeeded.fetch_add(1, Ordering::Relaxed) + 1 == dir.planned;
        match dir.version_plan.get() {
            Some(Ok(version_plan)) if is_last && version_plan.is_partial() => {
                let id = &dir.listing.id;
                version_plan.record_version(&self.index.partition(id), true).await.context(id)?;
                Ok(version_plan
                    .replaces_copies()
                    .then(|| NewLogVersion { partition: id.clone(), number: version_plan.version.number }))
            }
            _ => Ok(None),
        }
    }
}
