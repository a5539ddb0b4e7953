//! Encodes records in Kafka's three message formats (magic 0, 1 and 2).

use bytes::{BufMut, Bytes};

use super::codec::Codec;

/// The batch attribute that marks a transactional batch.
pub const TRANSACTIONAL: i16 = 1 << 4;
/// The batch attribute that marks a control batch.
pub const CONTROL: i16 = 1 << 5;

/// One Kafka record.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(&'static str, Option<Bytes>)>,
}

/// The encoding of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub magic: u8,
    pub codec: Codec,
    /// The batch attributes, apart from the codec's bits.
    pub flags: i16,
    pub producer_id: i64,
}

impl Format {
    /// An uncompressed, non-transactional batch of magic 2.
    pub const PLAIN: Self = Self { magic: 2, codec: Codec::None, flags: 0, producer_id: -1 };

    /// Returns every combination of magic and codec that Kafka allows.
    pub fn all() -> impl Iterator<Item = Self> {
        let pairs = (0..=2).flat_map(|magic| Codec::ALL.map(|codec| Self { magic, codec, ..Self::PLAIN }));
        pairs.filter(|format| format.magic == 2 || format.codec != Codec::Zstd)
    }

    /// Encodes `records` as one batch, or as a message set for magic 0 and 1.
    pub fn encode(self, epoch: i32, records: &[Record]) -> Vec<u8> {
        if self.magic < 2 {
            return self.message_set(records);
        }
        let mut body = Vec::new();
        for record in records {
            put_record(&mut body, record, &records[0]);
        }
        self.frame(epoch, records, &self.codec.compress(2, body))
    }

    /// Builds a magic 2 batch from a `body` that is already compressed, with a header that describes `records`.
    pub fn frame(self, epoch: i32, records: &[Record], body: &[u8]) -> Vec<u8> {
        let first = &records[0];
        let last = &records[records.len() - 1];
        let has_producer = self.producer_id >= 0;
        let mut batch = Vec::with_capacity(61 + body.len());
        batch.put_i64(first.offset);
        batch.put_i32(49 + body.len() as i32);
        batch.put_i32(epoch);
        batch.put_u8(2);
        batch.put_u32(0);
        batch.put_i16(self.flags | i16::from(self.codec.id()));
        batch.put_i32((last.offset - first.offset) as i32);
        batch.put_i64(first.timestamp);
        batch.put_i64(max_timestamp(records));
        batch.put_i64(self.producer_id);
        batch.put_i16(if has_producer { 0 } else { -1 });
        batch.put_i32(if has_producer && self.flags & CONTROL == 0 { 0 } else { -1 });
        batch.put_i32(records.len() as i32);
        batch.put_slice(body);
        let checksum = crc_fast::crc32_iscsi(&batch[21..]);
        batch[17..21].copy_from_slice(&checksum.to_be_bytes());
        batch
    }

    fn message_set(self, records: &[Record]) -> Vec<u8> {
        // Inside a compressed wrapper, magic 1 counts offsets from zero and magic 0 keeps them absolute.
        let base = if self.codec != Codec::None && self.magic == 1 { records[0].offset } else { 0 };
        let inner = |record: &Record| self.message(0, &Record { offset: record.offset - base, ..record.clone() });
        let messages = records.iter().flat_map(inner).collect();
        if self.codec == Codec::None {
            return messages;
        }
        let wrapper = Record {
            offset: records[records.len() - 1].offset,
            timestamp: max_timestamp(records),
            value: Some(self.codec.compress(self.magic, messages).into()),
            ..Record::default()
        };
        self.message(self.codec.id(), &wrapper)
    }

    fn message(self, attributes: u8, record: &Record) -> Vec<u8> {
        let mut body = vec![self.magic, attributes];
        if self.magic == 1 {
            body.put_i64(record.timestamp);
        }
        for field in [&record.key, &record.value] {
            body.put_i32(field.as_ref().map_or(-1, |bytes| bytes.len() as i32));
            body.put_slice(field.as_deref().unwrap_or_default());
        }
        let mut message = Vec::new();
        message.put_i64(record.offset);
        message.put_i32(4 + body.len() as i32);
        message.put_u32(crc32fast::hash(&body));
        message.put_slice(&body);
        message
    }
}

pub fn max_timestamp(records: &[Record]) -> i64 {
    records.iter().map(|record| record.timestamp).max().unwrap_or(-1)
}

fn put_record(out: &mut Vec<u8>, record: &Record, first: &Record) {
    let mut body = vec![0];
    put_varint(&mut body, record.timestamp - first.timestamp);
    put_varint(&mut body, record.offset - first.offset);
    put_field(&mut body, record.key.as_deref());
    put_field(&mut body, record.value.as_deref());
    put_varint(&mut body, record.headers.len() as i64);
    for (key, value) in &record.headers {
        put_field(&mut body, Some(key.as_bytes()));
        put_field(&mut body, value.as_deref());
    }
    put_field(out, Some(&body));
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.put_slice(field.unwrap_or_default());
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    let zigzag = (value << 1) ^ (value >> 63);
    prost::encoding::encode_varint(zigzag as u64, out);
}
