//! The settings of a bucket that would delete the archive, make it unreadable, or raise its cost.

use coldlog_common::error::Error;

use crate::prefixes::DIRECTORIES;

/// What a store's server has revealed about the bucket.
#[derive(Default)]
pub struct BucketReview {
    /// The kinds of setting that were read, such as "lifecycle rules".
    pub checked: Vec<&'static str>,
    /// The kinds of setting that could not be read, each with the reason.
    pub unreadable: Vec<(&'static str, Error)>,
    /// The settings that affect the archive.
    pub risks: Vec<BucketRisk>,
}

/// A setting of the bucket that affects the archive.
#[derive(Debug, PartialEq)]
pub enum BucketRisk {
    /// The named lifecycle rule deletes current objects.
    Deletes(String),
    /// The named rule moves objects to a class from which they must be restored before each read.
    Freezes(String),
    /// Deleted and overwritten objects are kept as old versions, and no rule expires those.
    KeepsVersions,
    /// Deleted and overwritten objects are billed for this many more days.
    SoftDeletes(u64),
    /// Objects cannot be deleted or overwritten until they have a minimum age.
    RetentionPolicy,
    /// The named storage class bills for each read and for a minimum time.
    ColdClass(String),
}

impl BucketReview {
    /// Records the outcome of reading one kind of setting, and returns the setting if it could be read.
    pub(crate) fn record<T>(&mut self, kind: &'static str, read: Result<T, Error>) -> Option<T> {
        read.inspect(|_| self.checked.push(kind)).map_err(|error| self.unreadable.push((kind, error))).ok()
    }
}

/// Returns true if a rule for the keys that begin with `rule_prefix` applies to any object of the archive.
pub(crate) fn affects_archive(rule_prefix: &str, store_prefix: &str) -> bool {
    let mut prefixes = DIRECTORIES.iter().chain(&["archive"]).map(|prefix| format!("{store_prefix}{prefix}"));
    prefixes.any(|prefix| prefix.starts_with(rule_prefix) || rule_prefix.starts_with(&prefix))
}

/// Returns true if such a rule applies to every segment.
pub(crate) fn covers_segments(rule_prefix: &str, store_prefix: &str) -> bool {
    format!("{store_prefix}data/").starts_with(rule_prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_affects_the_archive_if_their_prefixes_overlap() {
        for (rule, expected) in [
            ("", true),
            ("pro", true),
            ("prod/data/_a_", true),
            ("prod/backup/", true),
            ("prod/uploads/", false),
            ("production/", false),
        ] {
            assert_eq!(affects_archive(rule, "prod/"), expected, "{rule}");
        }
    }
}
