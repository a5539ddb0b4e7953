//! Finds the records of a restored topic that a table already takes from the topic which it was restored from.
//!
//! `coldlog restore` keeps offsets and gives the topic a new id, so the two topics begin with the same records. Every
//! one is compared, since a topic that was produced again with corrections can have most of the same records too.

use super::{
    Mirror,
    cdc::feed::{Feed, Item},
    source::Extent,
    wait,
};
use crate::{
    error::{Result, bail},
    kafka::records::Record,
};

/// Gives the offset, from `next` on, at which a partition stops repeating an earlier topic of the same name.
///
/// `followed` are all the partitions that the table reads, with a name's earlier topics first.
pub fn end_of_copies<'a>(
    mirror: &Mirror,
    followed: impl Iterator<Item = &'a Extent>,
    own: &Extent,
    mut next: i64,
    allows_plaintext: bool,
) -> Result<i64> {
    let earlier = followed.take_while(|extent| extent.id != own.id);
    for original in earlier.filter(|extent| extent.id.topic == own.id.topic && extent.id.number == own.id.number) {
        let end = original.end().min(own.end());
        // Retention may have taken the original's first records. If the later ones are copies, so are those.
        let Some((first, _)) = wait(mirror.source.oldest(original, next))? else { continue };
        let mut originals = Feed::new(&mirror.source, original.clone(), first, allows_plaintext);
        let mut copies = Feed::new(&mirror.source, own.clone(), first, allows_plaintext);
        while let Some(item) = copies.take(end)? {
            if mirror.stopping.is_cancelled() {
                bail!(Deferred, "it was stopped");
            }
            let copy = match item {
                Item::Record(copy) => copy,
                // A restore may begin at any offset, and the table has what came before from the original.
                Item::Missing(_) if next == 0 => continue,
                _ => break,
            };
            if originals.next == first {
                originals = Feed::new(&mirror.source, original.clone(), copy.offset, allows_plaintext);
            }
            if !record_at(&mut originals, copy.offset)?.is_some_and(|record| is_same(&record, &copy)) {
                break;
            }
            next = copy.offset + 1;
        }
    }
    Ok(next)
}

/// Passes over earlier records, which compaction may have removed from the copy.
fn record_at(feed: &mut Feed, offset: i64) -> Result<Option<Record>> {
    while let Some(item) = feed.take(offset + 1)? {
        if let Item::Record(record) = item
            && record.offset == offset
        {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

fn is_same(a: &Record, b: &Record) -> bool {
    (a.timestamp, &a.key, &a.value) == (b.timestamp, &b.key, &b.value) && a.headers.clone().eq(b.headers.clone())
}
