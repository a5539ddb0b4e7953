//! The reasons for refusing a write that can arise in a healthy cluster.

/// The reason why the archive refused a write. Callers find it with `Error::source_as`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteRefusal {
    /// A leader with a later epoch has written to the partition.
    #[error("a later leader epoch has taken over")]
    Fenced,
    /// The topic, the partition or the segment was deleted.
    #[error("the target of the write was deleted")]
    Deleted,
    /// A new log version would end before the archived records do, and would therefore hide some of them.
    #[error("the new log version would hide archived records")]
    EndsBeforeArchive,
}
