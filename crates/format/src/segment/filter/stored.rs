//! Encodes and decodes a filter's description and its pages.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use prost::Message;
use twox_hash::XxHash3_128;

use super::{
    FilteredSegment, IndexedFields, SegmentDigest, Term,
    layout::{Layout, MAX_PAGE_BITS, MAX_SET_BITS},
    rice,
};
use crate::{
    kafka::{PartitionId, batch::crc32c},
    segment::{
        Keyring, SecretKey, proto,
        stored_meta::{frame, unframe},
        transform::{Cipher, EncryptedPart},
    },
};

/// The configured keys, and the name of the one that encrypts a new filter.
pub type FilterEncryption<'a> = Option<(&'a Keyring, &'a str)>;

/// A `.filter` object whose contents are not decrypted.
pub struct StoredFilter(proto::Filter);

/// The description of a filter, with which its pages can be located and read.
pub struct Filter {
    pub(super) layout: Layout,
    cipher: Option<Cipher>,
    page_ends: Vec<u64>,
    page_checksums: Vec<u32>,
    only_page: Bytes,
}

/// Binds a filter's ciphertext to its partition, and to the list of segments, which is not encrypted.
fn cipher(data_key: &SecretKey, partition: &PartitionId, segments: &[u8]) -> Result<Cipher> {
    let PartitionId { topic, topic_id, number } = partition;
    let digest = XxHash3_128::oneshot(segments);
    Cipher::with_associated_data(data_key, format!("{topic}/{}/{number}/filter/{digest:032x}", topic_id.hex()))
}

fn inconsistent() -> Error {
    Error::new(Kind::DataLoss, "corrupt: the parts of the filter do not fit together")
}

impl StoredFilter {
    /// Verifies and parses a `.filter` object.
    pub fn decode(bytes: &Bytes) -> Result<Self> {
        proto::Filter::decode(unframe(bytes)?).map(Self).map_err(|error| Error::new(Kind::DataLoss, error))
    }

    /// Returns the segments that the filter covers.
    pub fn segments(&self) -> impl Iterator<Item = SegmentDigest> {
        self.0.segments.as_chunks().0.iter().copied().map(SegmentDigest)
    }

    /// Returns the name under which the filter's encryption key is configured, or else its stored name.
    pub fn key_name<'a>(&'a self, keys: &'a Keyring) -> Option<&'a str> {
        self.0.wrapped_key.as_ref().map(|wrapped| keys.name_for(wrapped).unwrap_or(&wrapped.key_name))
    }

    /// Decrypts the contents if they are encrypted, and decodes them.
    pub fn unpack(&self, partition: &PartitionId, keys: &Keyring) -> Result<Filter> {
        let with_key = |wrapped| cipher(&keys.unwrap(wrapped)?, partition, &self.0.segments);
        let cipher = self.0.wrapped_key.as_ref().map(with_key).transpose()?;
        let contents = match &cipher {
            Some(cipher) => cipher.decrypt(EncryptedPart::Contents, &self.0.contents)?,
            None => self.0.contents.clone(),
        };
        let contents = proto::FilterContents::decode(contents).map_err(|error| Error::new(Kind::DataLoss, error))?;
        let pages = contents.page_lengths.len();
        if !pages.is_power_of_two() || pages > 1 << MAX_PAGE_BITS || contents.page_checksums.len() != pages {
            return Err(inconsistent());
        }
        let layout = Layout::new(self.decode_segments(&contents).ok_or_else(inconsistent)?, pages.ilog2() as u8);
        let page_ends = contents.page_lengths.iter().scan(0, |end, length| {
            *end += u64::from(*length);
            Some(*end)
        });
        let page_ends = page_ends.collect();
        Ok(Filter { layout, cipher, page_ends, page_checksums: contents.page_checksums, only_page: contents.only_page })
    }

    fn decode_segments(&self, contents: &proto::FilterContents) -> Option<Vec<FilteredSegment>> {
        let decode_fields = |set: &proto::IndexedFields| {
            Arc::new(IndexedFields { keys: set.keys, headers: set.headers.iter().cloned().collect() })
        };
        let field_sets: Vec<_> = contents.field_sets.iter().map(decode_fields).collect();
        let mut bits = &contents.set_bits[..];
        let segment = |(position, digest): (usize, SegmentDigest)| {
            let fields = field_sets.get(*contents.segment_fields.get(position)? as usize)?.clone();
            let set_bits = bits.split_off(..*contents.segment_sets.get(position)? as usize)?.to_vec();
            let is_valid = set_bits.iter().all(|bits| (MAX_PAGE_BITS..=MAX_SET_BITS).contains(bits));
            is_valid.then_some(FilteredSegment { digest, fields, set_bits })
        };
        self.segments().enumerate().map(segment).collect()
    }
}

impl Filter {
    /// Returns the segments that the filter covers.
    pub fn segments(&self) -> &[FilteredSegment] {
        &self.layout.segments
    }

    /// Returns the number of the page that would have the term.
    pub fn page_of(&self, term: Term) -> u32 {
        term.leading_bits(self.layout.page_bits) as u32
    }

    /// Returns the stored page of a filter that has no `.pages` object.
    pub fn only_page(&self) -> Option<Bytes> {
        (self.layout.pages() == 1).then(|| self.only_page.clone())
    }

    /// Returns the place of a page in the `.pages` object.
    pub fn page_range(&self, page: u32) -> Range<u64> {
        page.checked_sub(1).map_or(0, |previous| self.page_ends[previous as usize])..self.page_ends[page as usize]
    }

    /// Returns for each segment whether it may have the term. `stored` is the term's page.
    pub fn segments_with(&self, term: Term, stored: Bytes) -> Result<Vec<bool>> {
        let page = self.page_of(term);
        let mut found = vec![false; self.layout.segments.len()];
        self.for_each_value(page, self.open_page(page, stored)?, |set, value| {
            let set = self.layout.sets[set];
            found[set.segment] |= value == self.layout.value_of(set, term);
        })?;
        Ok(found)
    }

    /// Verifies and decrypts a stored page.
    pub(super) fn open_page(&self, page: u32, stored: Bytes) -> Result<Bytes> {
        if crc32c(&stored) != self.page_checksums[page as usize] {
            bail!(DataLoss, "corrupt or cut short: page {page} of the filter fails its checksum");
        }
        match &self.cipher {
            Some(cipher) => cipher.decrypt(EncryptedPart::Block(page), &stored),
            None => Ok(stored),
        }
    }

    /// Calls `visit` with each value in an opened page, after the number of its set.
    pub(super) fn for_each_value(&self, page: u32, bytes: Bytes, mut visit: impl FnMut(usize, u64)) -> Result<()> {
        let mut positions = rice::Decoder::new(bytes)?;
        let mut set = 0;
        while let Some(position) = positions.next_value()? {
            loop {
                match self.layout.sets.get(set).ok_or_else(inconsistent)?.value_at(page, position) {
                    Some(value) => break visit(set, value),
                    None => set += 1,
                }
            }
        }
        Ok(())
    }
}

/// Encodes a new filter, one page after another.
pub(super) struct FilterWriter {
    pub layout: Layout,
    cipher: Option<Cipher>,
    stored: proto::Filter,
    contents: proto::FilterContents,
}

impl FilterWriter {
    pub fn new(segments: Vec<FilteredSegment>, partition: &PartitionId, encryption: FilterEncryption) -> Result<Self> {
        let mut contents = proto::FilterContents::default();
        for FilteredSegment { fields, set_bits, .. } in &segments {
            let fields = proto::IndexedFields { keys: fields.keys, headers: fields.headers.iter().cloned().collect() };
            let known = contents.field_sets.iter().position(|known| *known == fields);
            contents.segment_fields.push(known.unwrap_or(contents.field_sets.len()) as u32);
            contents.field_sets.extend(known.is_none().then_some(fields));
            contents.segment_sets.push(set_bits.len() as u32);
        }
        contents.set_bits = segments.iter().flat_map(|segment| segment.set_bits.iter().copied()).collect();
        let digests = segments.iter().flat_map(|segment| segment.digest.0).collect();
        let stored = proto::Filter { segments: digests, ..proto::Filter::default() };
        let mut writer = Self { layout: Layout::fitting(segments), cipher: None, stored, contents };
        if let Some((keys, name)) = encryption {
            let data_key = SecretKey::random()?;
            writer.stored.wrapped_key = Some(keys.wrap(name, &data_key)?);
            writer.cipher = Some(cipher(&data_key, partition, &writer.stored.segments)?);
        }
        Ok(writer)
    }

    /// Returns the number of the page to write next, or `None` if all are written.
    pub fn next_page(&self) -> Option<u32> {
        Some(self.contents.page_lengths.len() as u32).filter(|page| *page < self.layout.pages())
    }

    /// Encodes the next page, and appends what the `.pages` object gets of it to `out`.
    pub fn write_page(&mut self, ascending_positions: &[u64], out: &mut Vec<u8>) -> Result<()> {
        let mut page = rice::encode(ascending_positions)?;
        if let Some(cipher) = &self.cipher {
            page = cipher.encrypt(EncryptedPart::Block(self.contents.page_lengths.len() as u32), page)?;
        }
        self.contents.page_lengths.push(page.len() as u32);
        self.contents.page_checksums.push(crc32c(&page));
        if self.layout.pages() == 1 {
            self.contents.only_page = page.into();
        } else {
            out.extend(page);
        }
        Ok(())
    }

    /// Returns the `.filter` object.
    pub fn finish(self) -> Result<Bytes> {
        let mut contents = self.contents.encode_to_vec();
        if let Some(cipher) = &self.cipher {
            contents = cipher.encrypt(EncryptedPart::Contents, contents)?;
        }
        Ok(frame(&proto::Filter { contents: contents.into(), ..self.stored }))
    }
}
