//! Tracks whether another engine has updated or deleted rows, so that reprocessing does not undo those edits.
//!
//! Each of the mirror's commits stores what the snapshots before it showed, so an edit is still known after its
//! snapshot has expired. This state has a key of its own, because release 0.1.0 rejects a progress with unknown fields.

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::Offset;
use iceberg::spec::{Operation, Snapshot};
use serde::{Deserialize, Serialize};

use super::{progress::progress_in, table::Table};

/// The key in a snapshot's summary and in the table's properties.
const KEY: &str = "coldlog.edits";

/// The known updates and deletes by other engines in one table.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Edits {
    /// The last snapshot in which another engine updated or deleted rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<i64>,
    /// True if some snapshots expired before the mirror could check them for edits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_gap: bool,
    /// True if a record in the dead-letter table may also have had a row, so that a retry could undo its deletion.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_rows_of_bad_records: bool,
    /// The id of the last `retry` or `rebuild` that may have given rows to bad records. The dead-letter table stores the
    /// same id when it loses those records, so the two differ after a crash between the two commits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_reprocessing: Option<u64>,
    /// The lowest and highest offset of the rows that were recovered from the dead-letter table although another record
    /// has their offset. They may be from a dropped table, so the progress does not account for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovered_offsets: Option<[Offset; 2]>,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredEdits {
    /// The sequence number of the commit that stored this.
    commit: i64,
    #[serde(flatten)]
    edits: Edits,
}

/// Returns true if another engine updated or deleted rows in this snapshot.
pub fn is_edit(snapshot: &Snapshot) -> bool {
    progress_in(snapshot).is_none() && matches!(snapshot.summary().operation, Operation::Overwrite | Operation::Delete)
}

impl Edits {
    /// Combines the last stored state with the snapshots that were added after it.
    pub fn of(table: &Table) -> Self {
        let parse = |json: &str| serde_json::from_str::<StoredEdits>(json).ok();
        let mut last_edit = None;
        let mut oldest = 1;
        for snapshot in table.ancestry() {
            let summary = snapshot.summary();
            if let Some(StoredEdits { edits, .. }) = summary.additional_properties.get(KEY).and_then(|json| parse(json))
            {
                return Self { snapshot: last_edit.or(edits.snapshot), ..edits };
            }
            if is_edit(snapshot) {
                last_edit.get_or_insert(snapshot.snapshot_id());
            }
            oldest = snapshot.sequence_number();
        }
        // A property that is newer than the oldest ancestor belongs to a commit that was rolled back.
        let StoredEdits { commit, edits } =
            table.property(KEY).and_then(parse).filter(|stored| stored.commit < oldest).unwrap_or_default();
        Self { snapshot: last_edit.or(edits.snapshot), has_gap: edits.has_gap || commit + 1 != oldest, ..edits }
    }

    /// Widens `recovered_offsets` to include these.
    pub fn add_recovered(&mut self, [low, high]: [Offset; 2]) {
        let [old_low, old_high] = self.recovered_offsets.unwrap_or([low, high]);
        self.recovered_offsets = Some([old_low.min(low), old_high.max(high)]);
    }

    /// Returns the property that the commit with this sequence number stores.
    pub fn property(self, commit: i64) -> (String, String) {
        (KEY.into(), serde_json::json!(StoredEdits { commit, edits: self }).to_string())
    }

    /// Fails if another engine has edited rows, or may have.
    pub fn require_none(self) -> Result<()> {
        if let Some(snapshot) = self.snapshot {
            bail!(
                Refused,
                "another engine updated or deleted rows in snapshot {snapshot}, and this command would undo that. To run \
                 it anyway, pass --discard-edits, and repeat the edits afterwards. A `filter` or `drop` keeps erased \
                 data from coming back in the meantime."
            );
        }
        if self.has_gap {
            bail!(
                Refused,
                "some of the table's snapshots expired before the mirror could check them, so this command might undo \
                 another engine's updates or deletes. If there were none, or if you will repeat them, pass \
                 --discard-edits."
            );
        }
        Ok(())
    }
}
