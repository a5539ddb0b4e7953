//! Orders the events of all partitions around the start of a Debezium snapshot.
//!
//! Record timestamps alone cannot do this, because Kafka Connect sends many records in one millisecond. A change that
//! is wrongly put before a snapshot is lost when the snapshot replaces the table's rows.

use std::cmp::Ordering;

use crate::cdc::event::{EventMetadata, Op};

/// The earliest scanned row of a snapshot. A row of a requested snapshot has the position at which the stream paused.
#[derive(Clone, Copy)]
pub struct SnapshotStart(pub EventMetadata);

impl SnapshotStart {
    /// Returns true if Debezium sent the event before the snapshot.
    pub fn is_after(&self, event: &EventMetadata) -> bool {
        let row = &self.0;
        // A timestamp is wrong if the database's clock and the LSN both contradict it. That happens with
        // `message.timestamp.type=LogAppendTime`, or if Kafka Connect's clock is set back.
        let has_earlier_time = event.time_us <= row.time_us;
        match event.sent_ms.cmp(&row.sent_ms) {
            Ordering::Less => has_earlier_time || event.latest_lsn() < row.lsn || self.paused_after(event),
            Ordering::Equal => self.paused_after(event),
            Ordering::Greater => has_earlier_time && self.paused_after(event),
        }
    }

    /// Returns true if the event's own fields show that the stream had passed it when it paused for the snapshot.
    fn paused_after(&self, event: &EventMetadata) -> bool {
        let row = &self.0;
        match event.op {
            Op::Snapshot(_) => event.time_us < row.time_us && event.position() <= row.position(),
            Op::End | Op::Incremental => Some(event.commit_floor()) <= row.last_commit,
            _ => {
                Some(event.commit_floor()) < row.last_commit
                    || event.txid.is_some() && event.txid == row.txid && event.lsn <= row.lsn
            }
        }
    }
}

/// Returns true if the event comes before the next snapshot, or if there is none.
pub fn precedes(event: &EventMetadata, next: Option<SnapshotStart>) -> bool {
    next.is_none_or(|next| next.is_after(event))
}
