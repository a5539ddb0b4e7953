//! A minimal broker, which is not Kafka, that tiers one partition using only the `Tiering` service.
//!
//! The broker writes records into small segments and uploads the closed ones through the sidecar. It then deletes the
//! local segments that the sidecar allows, and serves offset 0 from the archive.
//!
//! ```sh
//! mkdir logs && coldlog serve --listen 127.0.0.1:7070 --log-dir logs &
//! cargo run --example broker -- http://127.0.0.1:7070 logs
//! ```

use std::{
    env,
    error::Error,
    fs,
    io::{self, Write},
    ops::Range,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::BufMut;
use coldlog::v1::{
    FetchRequest, GetProgressRequest, GetProgressResponse, LocalFile, LogSource, OffsetRange, Partition, RollHeader,
    RollRequest, log_source, roll_request, tiering_client::TieringClient,
};
use tonic::transport::Channel;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RECORDS_PER_SEGMENT: i64 = 100;
/// A replicated broker increases its leader epoch at each election, and the sidecar then refuses the old leader.
const LEADER_EPOCH: i32 = 0;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [address, log_dir] = &args[..] else { return Err("usage: broker http://HOST:PORT|unix:PATH LOG_DIR".into()) };
    run(address, Path::new(log_dir), &mut io::stdout()).await
}

/// Runs the example against the sidecar at `address`, and prints each step to `out`.
pub async fn run(address: &str, log_dir: &Path, out: &mut impl Write) -> Result<()> {
    let mut broker = Broker::start(address, log_dir).await?;
    for number in 0..350 {
        broker.produce(&format!("greeting {number}"))?;
    }
    writeln!(out, "wrote offsets {:?}", broker.local_offsets())?;

    broker.archive_closed_segments().await?;
    broker.delete_archived_segments().await?;
    writeln!(out, "the disk now holds {:?}", broker.local_offsets())?;

    for offset in [0, 349] {
        let source = if broker.local_offsets().contains(&offset) { "disk" } else { "archive" };
        writeln!(out, "offset {offset}, from the {source}: {}", broker.consume(offset).await?)?;
    }
    Ok(())
}

/// A broker with a single partition.
struct Broker {
    sidecar: TieringClient<Channel>,
    partition: Partition,
    dir: PathBuf,
    /// The offsets of each segment on disk, oldest first. The last is the active one.
    segments: Vec<Range<i64>>,
}

impl Broker {
    async fn start(address: &str, log_dir: &Path) -> Result<Self> {
        // A new topic id keeps this run separate from earlier runs in the same archive.
        let topic_id: u128 = rand::random();
        let dir = log_dir.canonicalize()?.join(format!("greetings-{topic_id:032x}"));
        fs::create_dir(&dir)?;
        Ok(Self {
            sidecar: TieringClient::connect(address.to_owned()).await?,
            partition: Partition {
                topic: "greetings".into(),
                topic_id: topic_id.to_be_bytes().to_vec().into(),
                partition: 0,
            },
            dir,
            segments: vec![Range::default()],
        })
    }

    fn local_offsets(&self) -> Range<i64> {
        self.segments[0].start..self.segments[self.segments.len() - 1].end
    }

    fn path(&self, segment: &Range<i64>) -> PathBuf {
        self.dir.join(format!("{:020}.log", segment.start))
    }

    fn produce(&mut self, value: &str) -> Result<()> {
        let offset = self.local_offsets().end;
        if offset > 0 && offset % RECORDS_PER_SEGMENT == 0 {
            self.segments.push(offset..offset);
        }
        let active = self.segments.len() - 1;
        let mut file = fs::File::options().create(true).append(true).open(self.path(&self.segments[active]))?;
        file.write_all(&encode_batch(offset, value)?)?;
        self.segments[active].end += 1;
        Ok(())
    }

    /// Asks the sidecar how far the partition is archived. The archive is the only record of that, so a restarted
    /// broker or a new leader needs no state of its own.
    async fn progress(&mut self) -> Result<GetProgressResponse> {
        let request = GetProgressRequest {
            partition: Some(self.partition.clone()),
            leader_epoch: Some(LEADER_EPOCH),
            local_start_offset: self.local_offsets().start,
            ..Default::default()
        };
        Ok(self.sidecar.get_progress(request).await?.into_inner())
    }

    /// Uploads the closed segments that are not archived yet. Only the leader does this. After an error, call it again,
    /// because repeating a `Roll` is safe.
    async fn archive_closed_segments(&mut self) -> Result<()> {
        let tiered_until = self.progress().await?.tiered_until;
        let closed = &self.segments[..self.segments.len() - 1];
        for segment in closed.iter().filter(|segment| segment.end > tiered_until) {
            let path = self.path(segment);
            let file = LocalFile { path: path.display().to_string(), ..Default::default() };
            let header = RollHeader {
                partition: Some(self.partition.clone()),
                leader_epoch: LEADER_EPOCH,
                offsets: Some(OffsetRange { start: segment.start, end: segment.end }),
                log: Some(LogSource { size: path.metadata()?.len(), from: Some(log_source::From::File(file)) }),
                ..Default::default()
            };
            let request = RollRequest { part: Some(roll_request::Part::Header(header)) };
            self.sidecar.roll(tokio_stream::once(request)).await?;
        }
        Ok(())
    }

    /// Deletes the local segments that the sidecar allows. Every replica does this.
    async fn delete_archived_segments(&mut self) -> Result<()> {
        let deletable_until = self.progress().await?.deletable_until;
        while self.segments.len() > 1 && self.segments[0].end <= deletable_until {
            fs::remove_file(self.path(&self.segments[0]))?;
            self.segments.remove(0);
        }
        Ok(())
    }

    /// Returns the value at `offset`, from the local disk if it is there and otherwise from the archive.
    async fn consume(&mut self, offset: i64) -> Result<String> {
        let batches = match self.segments.iter().find(|segment| segment.contains(&offset)) {
            Some(segment) => fs::read(self.path(segment))?.into(),
            None => {
                let request = FetchRequest { partition: Some(self.partition.clone()), offset, ..Default::default() };
                self.sidecar.fetch(request).await?.into_inner().batches
            }
        };
        find_value(&batches, offset)
    }
}

const BATCH_HEADER: usize = 61;
/// The size of the fields before a record's value: its length, attributes, two deltas, key length and value length.
const RECORD_HEADER: usize = 6;

/// Encodes a Kafka record batch with one record. The value must be short enough for every varint to fit in one byte.
fn encode_batch(offset: i64, value: &str) -> Result<Vec<u8>> {
    let varint = |length: usize| i8::try_from(length * 2).map(i8::cast_unsigned).map_err(|_| "the value is too long");
    let mut record = vec![varint(RECORD_HEADER + value.len())?, 0, 0, 0, 1, varint(value.len())?];
    record.put_slice(value.as_bytes());
    record.put_u8(0); // no headers

    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64;
    let mut checked = vec![0; 6]; // attributes, last offset delta
    checked.put_i64(now);
    checked.put_i64(now);
    checked.put_bytes(0xff, 14); // no producer id, producer epoch or sequence
    checked.put_i32(1);
    checked.put_slice(&record);

    let mut batch = offset.to_be_bytes().to_vec();
    batch.put_u32(9 + checked.len() as u32);
    batch.put_i32(LEADER_EPOCH);
    batch.put_u8(2); // magic
    batch.put_u32(crc_fast::crc32_iscsi(&checked));
    batch.put_slice(&checked);
    Ok(batch)
}

/// Finds a record among batches that `encode_batch` wrote.
fn find_value(mut batches: &[u8], offset: i64) -> Result<String> {
    while batches.len() > BATCH_HEADER {
        let size = 12 + u32::from_be_bytes(batches[8..12].try_into()?) as usize;
        if batches[..8] == offset.to_be_bytes() {
            return Ok(str::from_utf8(&batches[BATCH_HEADER + RECORD_HEADER..size - 1])?.into());
        }
        batches = &batches[size..];
    }
    Err(format!("no record has offset {offset}").into())
}
