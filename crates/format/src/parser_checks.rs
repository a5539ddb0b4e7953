//! What holds of each parser for any bytes: it never panics, and what it accepts is consistent.
//! The property tests and the fuzz targets both run these.

use bytes::Bytes;

use crate::{
    kafka::{
        PartitionId, Topic, Uuid,
        batch::{Header, crc32c},
        checkpoint,
        indexes::{IndexLayout, last_offset_entry},
        records,
    },
    segment::{Envelope, IndexName, Keyring, Scanner, layout::DataName},
};

pub fn batches(bytes: &[u8]) {
    let scan = |piece: usize| {
        let mut scanner = Scanner::new(0..i64::MAX);
        bytes.chunks(piece).try_for_each(|piece| scanner.feed(piece).map(drop))?;
        scanner.finish().map(|scan| (scan.crc32c, scan.end_offset, scan.max_timestamp, scan.transactions))
    };
    let whole = scan(usize::MAX).ok();
    assert_eq!(scan(1 + bytes.len() % 67).ok(), whole, "the size of the pieces matters");
    assert!(whole.is_none_or(|(crc, ..)| crc == crc32c(bytes)));

    // Past the CRC, which a producer can make right for any contents.
    if let Some(header) = Header::parse(bytes).ok().filter(|header| header.size <= bytes.len()) {
        let batch = Bytes::copy_from_slice(&bytes[..header.size]);
        let walked = records::for_each(&header, &batch, |record| {
            record.headers.for_each(drop);
            Ok(())
        });
        assert!(records::first_offset(&header, &batch).is_ok() || walked.is_err());
        assert!(records::marker(&header, &batch).is_err() || walked.is_ok());
    }
}

/// Kafka's index files and checkpoints, and the names in coldlog's own index.
pub fn indexes(bytes: &[u8]) {
    for (layout, entry) in [(IndexLayout::Offset, 8), (IndexLayout::Time, 12), (IndexLayout::Transaction, 34)] {
        let [some, all] = [1 << 20, i64::MAX].map(|end| layout.length_before(bytes, 7, end));
        assert!(some <= all && all <= bytes.len() && some % entry == 0 && all % entry == 0);
    }
    assert_eq!(last_offset_entry(bytes, i64::MAX).is_some(), bytes.len() >= 8);
    if let Ok(epochs) = checkpoint::leader_epochs(bytes) {
        assert_eq!(checkpoint::leader_epochs(checkpoint::encode_leader_epochs(&epochs).as_bytes()).unwrap(), epochs);
    }
    let _need_only_return = (checkpoint::offsets(bytes), checkpoint::topic_id(bytes));
    let text = String::from_utf8_lossy(bytes);
    assert!(IndexName::parse(&text).is_none_or(|name| name.to_string() == text));
    assert!(DataName::parse(&text).is_none_or(|name| name.to_string() == text));
}

/// `body` is a `.meta` without its checksum, which would stop every change before the parser.
pub fn meta(body: &[u8]) {
    let Ok(envelope) = Envelope::decode(&[body, &crc32c(body).to_be_bytes()].concat().into()) else { return };
    assert_eq!(Envelope::decode(&envelope.encode()).unwrap(), envelope);
    let entry = envelope.entry;
    assert_eq!(envelope.stored_range(0..entry.blocks()), 0..entry.stored_size);
    let partition = PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 };
    if let Ok(meta) = envelope.open(&partition, &Keyring::default()) {
        for value in [0, entry.key.start, entry.key.end, i64::MAX] {
            assert!(meta.position_of_offset(value).max(meta.position_of_time(value)) <= entry.size);
            meta.transactions.outcome(value, value);
        }
    }
}
