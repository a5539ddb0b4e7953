//! Builds, encodes and decodes bundles. A bundle is one data object with small segments of many partitions, and a
//! manifest that lists them.

use std::{collections::VecDeque, fmt, ops::Range};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use prost::Message;

use super::{
    BLOCK_BYTES, BlockEncoder, BlockTable, BrokerMetadata, Entry, IndexFiles, LogScanner, LogVersion, Origin,
    SegmentKey, StoreId, StoredMeta, proto, stored_meta,
};
use crate::kafka::{LeaderEpoch, Offset, PartitionId, Topic, Uuid, epochs::Epochs};

/// The name of a bundle's two objects. Ids are ordered by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BundleId {
    /// The time at which the bundle was built.
    pub at_ms: i64,
    /// A random number.
    pub random: u64,
}

impl BundleId {
    /// Returns the id of the bundle that holds a bundled segment.
    pub fn of(entry: &Entry) -> Self {
        Self { at_ms: entry.stored_at_ms, random: entry.attempt }
    }

    /// Parses a name. It accepts only the exact spelling that `Display` produces.
    pub fn parse(name: &str) -> Option<Self> {
        let (at_ms, random) = name.split_once('-')?;
        let id = Self { at_ms: at_ms.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? };
        (id.to_string() == name).then_some(id)
    }
}

impl fmt::Display for BundleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:013}-{:016x}", self.at_ms, self.random)
    }
}

/// Consecutive batches of one partition, which become one segment of a bundle.
pub struct Batches {
    /// The partition.
    pub partition: PartitionId,
    /// The log version that the batches belong to.
    pub version: LogVersion,
    /// The offsets that the batches cover. Compaction may have removed some of them.
    pub offsets: Range<Offset>,
    /// The leader epochs up to the last offset.
    pub history: Epochs,
    /// The batches, as the broker sent them.
    pub chunks: Vec<Bytes>,
}

impl Batches {
    /// Returns the key of the segment.
    pub fn key(&self) -> SegmentKey {
        let last_epoch = self.history.epoch_at(self.offsets.end - 1).unwrap_or(LeaderEpoch::ZERO);
        SegmentKey::for_backup(self.version, self.offsets.clone(), last_epoch)
    }

    /// Returns the size of the batches.
    pub fn size(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.len() as u64).sum()
    }
}

/// A bundle's manifest.
#[derive(Debug)]
pub struct Bundle {
    /// The bundle's id.
    pub id: BundleId,
    /// The name of the backup process that wrote the bundle.
    pub writer: String,
    /// The store that holds the data object.
    pub store: StoreId,
    /// The topics in ascending order. A reader may hold a million segments, so they stay in their compact form.
    topics: Vec<(Topic, Uuid, Vec<proto::BundledSegment>)>,
}

/// A segment in a bundle.
#[derive(Clone, Copy)]
pub struct BundledSegment<'a> {
    /// The bundle.
    pub bundle: &'a Bundle,
    stored: &'a proto::BundledSegment,
}

impl BundledSegment<'_> {
    /// Returns the index entry under which readers see the segment.
    pub fn entry(&self) -> Entry {
        let stored = self.stored;
        let version = LogVersion { number: stored.version_number, source: stored.version_source };
        let start = Offset(stored.start_offset as i64);
        let last_epoch = LeaderEpoch(stored.last_epoch as i32);
        Entry {
            key: SegmentKey::for_backup(version, start..start + stored.offsets as i64, last_epoch),
            generation: Entry::BUNDLED_GENERATION,
            attempt: self.bundle.id.random,
            revision: 1,
            store: self.bundle.store,
            first_epoch: LeaderEpoch(stored.first_epoch as i32),
            size: stored.size.into(),
            stored_size: stored.stored_size.into(),
            max_timestamp: stored.max_timestamp,
            stored_at_ms: self.bundle.id.at_ms,
            origin: Origin::Tier,
            has_aborts: stored.has_aborts,
        }
    }

    /// Returns the place of the segment's `.log` and `.meta` together in the data object.
    pub fn range(&self) -> Range<u64> {
        self.stored.position.into()..self.meta_range().end
    }

    /// Returns the place of the segment's `.meta` in the data object.
    pub fn meta_range(&self) -> Range<u64> {
        let start = u64::from(self.stored.position) + u64::from(self.stored.stored_size);
        start..start + u64::from(self.stored.meta_size)
    }
}

impl Bundle {
    /// Creates a manifest with no segments.
    pub fn new(id: BundleId, writer: String, store: StoreId) -> Self {
        Self { id, writer, store, topics: Vec::new() }
    }

    /// Validates and encodes the batches, and appends them to `data`, which holds the data object so far. Partitions
    /// must be added in ascending order. After a failure, `data` must be discarded.
    pub fn add(&mut self, batches: Batches, mut encoder: BlockEncoder, data: &mut Vec<u8>) -> Result<()> {
        let key = batches.key();
        let size = batches.size();
        let position = data.len();
        let mut scanner = LogScanner::new(key.offsets());
        let mut blocks = BlockTable::default();
        // Each chunk is freed once it is encoded, because one partition can fill a whole bundle.
        let mut chunks = VecDeque::from(batches.chunks);
        for start in (0..size).step_by(BLOCK_BYTES as usize) {
            let length = BLOCK_BYTES.min(size - start) as usize;
            let mut block = Vec::with_capacity(length);
            while block.len() < length
                && let Some(chunk) = chunks.front_mut()
            {
                block.extend_from_slice(&chunk.split_to(chunk.len().min(length - block.len())));
                if chunk.is_empty() {
                    chunks.pop_front();
                }
            }
            let precompressed = scanner.feed(&block)?;
            let block = encoder.encode_block(block, precompressed)?;
            blocks.push(&block);
            data.extend_from_slice(&block);
        }
        let scan = scanner.finish()?;
        let epochs = batches.history.within(key.offsets());
        let too_large = |_| Error::new(Kind::Invalid, "a bundle cannot be larger than 4 GiB");
        let mut stored = proto::BundledSegment {
            partition: batches.partition.number.unsigned_abs(),
            start_offset: key.start.0.unsigned_abs(),
            offsets: key.end.abs_diff(key.start),
            first_epoch: epochs.first().map_or(key.last_epoch, |first| first.epoch).0.unsigned_abs(),
            last_epoch: key.last_epoch.0.unsigned_abs(),
            version_number: batches.version.number,
            version_source: batches.version.source,
            max_timestamp: scan.max_timestamp,
            has_aborts: scan.transactions.has_aborts(),
            size: size.try_into().map_err(too_large)?,
            position: position.try_into().map_err(too_large)?,
            stored_size: blocks.bytes().try_into().map_err(too_large)?,
            meta_size: 0,
        };
        let entry = BundledSegment { bundle: self, stored: &stored }.entry();
        // Nothing serves a bundled segment to a broker, so its index files would only take space.
        let indexes = IndexFiles { offset: Some(Bytes::new()), time: Some(Bytes::new()), ..IndexFiles::default() };
        let description = BrokerMetadata { epochs, history: batches.history, broker_id: -1, indexes };
        let meta = StoredMeta::build(entry, description, scan, blocks, encoder)?.encode();
        stored.meta_size = meta.len().try_into().map_err(too_large)?;
        data.extend_from_slice(&meta);
        let PartitionId { topic, topic_id, .. } = batches.partition;
        match self.topics.last_mut().filter(|(name, id, _)| (name, *id) == (&topic, topic_id)) {
            Some((.., segments)) => segments.push(stored),
            None => self.topics.push((topic, topic_id, vec![stored])),
        }
        Ok(())
    }

    /// Returns every segment with its partition, in the order of the data object.
    pub fn segments(&self) -> impl Iterator<Item = (PartitionId, BundledSegment<'_>)> {
        self.topics.iter().flat_map(move |(topic, topic_id, segments)| {
            segments.iter().map(move |stored| {
                let id = PartitionId { topic: topic.clone(), topic_id: *topic_id, number: stored.partition as i32 };
                (id, BundledSegment { bundle: self, stored })
            })
        })
    }

    /// Returns the number of segments.
    pub fn segment_count(&self) -> usize {
        self.topics.iter().map(|(.., segments)| segments.len()).sum()
    }

    /// Returns the segments of one partition.
    pub fn segments_of(&self, partition: &PartitionId) -> impl Iterator<Item = BundledSegment<'_>> + use<'_> {
        let found =
            self.topics.binary_search_by(|(name, id, _)| (name, id).cmp(&(&partition.topic, &partition.topic_id)));
        let segments = found.map_or(&[][..], |position| &self.topics[position].2);
        let number = partition.number.unsigned_abs();
        let from_first = &segments[segments.partition_point(|stored| stored.partition < number)..];
        let of_partition = from_first.iter().take_while(move |stored| stored.partition == number);
        of_partition.map(|stored| BundledSegment { bundle: self, stored })
    }

    /// Returns the bytes of the manifest.
    pub fn encode(&self) -> Bytes {
        let topic = |(name, id, segments): &(Topic, Uuid, Vec<proto::BundledSegment>)| proto::BundledTopic {
            name: name.to_string(),
            id: id.0.to_vec().into(),
            segments: segments.clone(),
        };
        let topics = self.topics.iter().map(topic).collect();
        stored_meta::frame(&proto::Bundle { writer: self.writer.clone(), store: self.store.0, topics })
    }

    /// Verifies and parses a manifest.
    pub fn decode(id: BundleId, bytes: &Bytes) -> Result<Self> {
        let body =
            proto::Bundle::decode(stored_meta::unframe(bytes)?).map_err(|error| Error::new(Kind::DataLoss, error))?;
        let is_valid = |stored: &proto::BundledSegment| {
            let end = stored.start_offset.checked_add(stored.offsets).filter(|end| *end <= i64::MAX as u64);
            let numbers = [stored.partition, stored.first_epoch, stored.last_epoch];
            end.is_some() && stored.offsets > 0 && numbers.iter().all(|number| *number <= i32::MAX as u32)
        };
        let topic = |mut topic: proto::BundledTopic| {
            if !topic.segments.iter().all(is_valid) {
                bail!(DataLoss, "corrupt: a segment has impossible offsets or epochs");
            }
            topic.segments.shrink_to_fit();
            Ok((Topic::new(&topic.name)?, Uuid::from_bytes(&topic.id)?, topic.segments))
        };
        let topics = body.topics.into_iter().map(topic).collect::<Result<_>>();
        let topics = topics.map_err(|error| error.with_kind(Kind::DataLoss))?;
        Ok(Self { id, writer: body.writer, store: StoreId(body.store), topics })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kafka::fixtures, segment::Keyring};

    fn batches(topic: &str, number: i32, offset: i64) -> Batches {
        Batches {
            partition: PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid([1; 16]), number },
            version: LogVersion::FIRST,
            offsets: Offset(offset)..Offset(offset + 1),
            history: fixtures::epochs(&[(0, 0)]),
            chunks: vec![fixtures::plain(offset, b"value").into()],
        }
    }

    #[test]
    fn each_segment_is_found_by_its_partition_and_any_damage_to_the_manifest_is_noticed() {
        let id = BundleId { at_ms: 5, random: 6 };
        let mut bundle = Bundle::new(id, "a".into(), StoreId::DEFAULT);
        let mut data = Vec::new();
        let added = [("a", 0, 1), ("a", 2, 7), ("b", 0, 9)];
        for (topic, number, offset) in added {
            bundle.add(batches(topic, number, offset), BlockEncoder::new(false).unwrap(), &mut data).unwrap();
        }
        let manifest = bundle.encode();
        let bundle = Bundle::decode(id, &manifest).unwrap();
        let part = |range: Range<u64>| Bytes::copy_from_slice(&data[range.start as usize..range.end as usize]);
        for expected in added.map(|(topic, number, offset)| batches(topic, number, offset)) {
            let [segment] = bundle.segments_of(&expected.partition).collect::<Vec<_>>()[..] else { panic!() };
            let meta = StoredMeta::decode_for(&segment.entry(), &part(segment.meta_range())).unwrap();
            let meta = meta.unpack(&expected.partition, &Keyring::default()).unwrap();
            let log = meta.decode_block(0, part(segment.range().start..segment.meta_range().start)).unwrap();
            assert_eq!((log, meta.entry.key), (expected.chunks[0].clone(), expected.key()));
        }
        assert_eq!(bundle.segments_of(&batches("a", 1, 0).partition).count(), 0);
        for at in 0..manifest.len() {
            let mut damaged = manifest.to_vec();
            damaged[at] ^= 1;
            assert_eq!(Bundle::decode(id, &damaged.into()).unwrap_err().kind, Kind::DataLoss);
        }
    }
}
