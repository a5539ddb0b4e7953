//! Checks that each parser handles any input: it never panics, and the values that it accepts are consistent.
//!
//! The property tests and the fuzz targets both run these checks.

use std::ops::ControlFlow;

use bytes::Bytes;

use crate::{
    kafka::{
        Offset, PartitionId, Topic, Uuid,
        batch::{Header, crc32c},
        checkpoint,
        indexes::{IndexLayout, last_offset_entry},
        record_keys::{self, RecordField},
        record_times::{self, RecordTime},
        records,
    },
    segment::{IndexName, Keyring, LogScanner, StoredMeta, layout::DataName},
};

/// Checks the log scanner and the parsers of batches and records.
pub fn batches(bytes: &[u8]) {
    let scan = |chunk: usize| {
        let mut scanner = LogScanner::new(Offset::ZERO..Offset::MAX);
        bytes.chunks(chunk).try_for_each(|chunk| scanner.feed(chunk).map(drop))?;
        scanner.finish().map(|scan| (scan.crc32c, scan.end_offset, scan.max_timestamp, scan.transactions))
    };
    let whole = scan(usize::MAX).ok();
    assert_eq!(scan(1 + bytes.len() % 67).ok(), whole, "the result depends on the chunk size");
    assert!(whole.is_none_or(|(crc, ..)| crc == crc32c(bytes)));

    // This part skips the CRC check, since a producer can compute a valid CRC for any contents.
    if let Some(header) = Header::parse(bytes).ok().filter(|header| header.size <= bytes.len()) {
        let batch = Bytes::copy_from_slice(&bytes[..header.size]);
        let mut expected = Vec::new();
        let mut expected_fields = Vec::new();
        let walked = records::for_each(&header, &batch, |record| {
            expected.push(RecordTime { offset: record.offset, timestamp: record.timestamp });
            expected_fields.extend(record.key.map(|key| vec![key.to_vec()]));
            expected_fields.extend(record.headers.filter_map(|(name, value)| Some(vec![name.into(), value?.into()])));
            Ok(())
        });
        let mut times = Vec::new();
        let streamed = record_times::for_each(&header, &batch, |time| {
            times.push(time);
            ControlFlow::Continue(())
        });
        assert!(walked.is_err() || streamed.is_ok() && times == expected);
        let mut fields = Vec::new();
        let streamed = record_keys::for_each(&header, &batch, 1 << 20, true, |field| {
            fields.push(match field {
                RecordField::Key(key) => vec![key.to_vec()],
                RecordField::Header(name, value) => vec![name.to_vec(), value.to_vec()],
            });
            Ok(())
        });
        assert!(walked.is_err() || streamed.is_ok() && fields == expected_fields);
        assert!(records::first_offset(&header, &batch).is_ok() || walked.is_err());
        assert!(records::marker(&header, &batch).is_err() || walked.is_ok());
    }
}

/// Checks the parsers of Kafka's index and checkpoint files, and of the archive's object names.
pub fn indexes(bytes: &[u8]) {
    for (layout, entry) in [(IndexLayout::Offset, 8), (IndexLayout::Time, 12), (IndexLayout::Transaction, 34)] {
        let [some, all] = [Offset(1 << 20), Offset::MAX].map(|end| layout.length_before(bytes, Offset(7), end));
        assert!(some <= all && all <= bytes.len() && some % entry == 0 && all % entry == 0);
    }
    assert_eq!(last_offset_entry(bytes, Offset::MAX).is_some(), bytes.len() >= 8);
    if let Ok(epochs) = checkpoint::leader_epochs(bytes) {
        assert_eq!(checkpoint::leader_epochs(checkpoint::encode_leader_epochs(&epochs).as_bytes()).unwrap(), epochs);
    }
    // These two only have to return without a panic.
    let _ = checkpoint::offsets(bytes);
    let _ = checkpoint::topic_id(bytes);
    let text = String::from_utf8_lossy(bytes);
    assert!(IndexName::parse(&text).is_none_or(|name| name.to_string() == text));
    assert!(DataName::parse(&text).is_none_or(|name| name.to_string() == text));
}

/// Checks the `.meta` parser. `body` has no checksum, because a checksum would reject every mutation before the parser.
pub fn meta(body: &[u8]) {
    let Ok(stored) = StoredMeta::decode(&[body, &crc32c(body).to_be_bytes()].concat().into()) else { return };
    assert_eq!(StoredMeta::decode(&stored.encode()).unwrap(), stored);
    let entry = stored.entry;
    assert_eq!(stored.stored_range(0..entry.blocks()), 0..entry.stored_size);
    let partition = PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 };
    if let Ok(meta) = stored.unpack(&partition, &Keyring::default()) {
        for value in [Offset::ZERO, entry.key.start, entry.key.end, Offset::MAX] {
            assert!(meta.position_of_offset(value).max(meta.position_of_time(value.0)) <= entry.size);
            meta.transactions.outcome(value.0, value);
        }
    }
}
