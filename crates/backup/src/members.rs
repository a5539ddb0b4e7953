//! Divides the work among the running backup processes. It does no harm if they disagree for a while.

use coldlog_core::{cluster::BackupReport, policy::Pattern};
use coldlog_format::kafka::{PartitionId, Topic};
use twox_hash::XxHash3_128;

/// The running processes that follow one cluster, as one of them sees them.
#[derive(Clone)]
pub struct Members {
    own: Member,
    others: Vec<Member>,
}

#[derive(Clone)]
struct Member {
    name: String,
    patterns: Vec<Pattern>,
}

/// Returns true if the topic matches one of the patterns, or if there are none.
pub fn is_selected(patterns: &[Pattern], topic: &Topic) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(topic.as_str()))
}

impl Members {
    /// `others` are the reports of the other running processes.
    pub fn new<'a>(name: &str, patterns: &[Pattern], others: impl Iterator<Item = &'a BackupReport>) -> Self {
        // A process whose patterns this release cannot parse is left out, so this one takes its partitions too.
        let member = |report: &BackupReport| {
            let patterns = report.patterns.iter().map(|pattern| Pattern::new(pattern).ok()).collect::<Option<_>>()?;
            Some(Member { name: report.name.clone(), patterns })
        };
        Self {
            own: Member { name: name.into(), patterns: patterns.into() },
            others: others.filter_map(member).collect(),
        }
    }

    /// Returns true if this process follows the partition. A change of members moves only the partitions that it must.
    pub fn owns(&self, partition: &PartitionId) -> bool {
        let weight = |member: &Member| {
            let hash = || XxHash3_128::oneshot(format!("{}/{partition}", member.name).as_bytes());
            is_selected(&member.patterns, &partition.topic).then(hash)
        };
        weight(&self.own) > self.others.iter().filter_map(weight).max()
    }

    /// Returns true if this process does the work that only one needs to do.
    pub fn is_first(&self) -> bool {
        self.others.iter().all(|other| other.name > self.own.name)
    }

    /// Returns true if this process folds the bundles that the named process wrote.
    pub fn folds_for(&self, writer: &str) -> bool {
        writer == self.own.name || self.is_first() && self.others.iter().all(|other| other.name != writer)
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::Uuid;

    use super::*;

    #[test]
    fn each_selected_partition_has_one_owner_and_each_bundle_one_folder() {
        let report = |name: &str, pattern: &str| BackupReport {
            name: name.into(),
            patterns: vec![pattern.into()],
            ..Default::default()
        };
        let reports = [report("a", "orders"), report("b", "*"), report("c", "*")];
        let all = reports.each_ref().map(|own| {
            let others = reports.iter().filter(|other| other.name != own.name);
            Members::new(&own.name, &[Pattern::new(&own.patterns[0]).unwrap()], others)
        });
        for (topic, is_shared_with_first) in [("orders", true), ("users", false)] {
            let id = |number| PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid::ZERO, number };
            assert!((0..100).all(|number| all.iter().filter(|members| members.owns(&id(number))).count() == 1));
            let has_share = all.each_ref().map(|members| (0..100).any(|number| members.owns(&id(number))));
            assert_eq!(has_share, [is_shared_with_first, true, true]);
        }
        assert_eq!(all.each_ref().map(|members| members.folds_for("b")), [false, true, false]);
        assert_eq!(all.each_ref().map(|members| members.folds_for("gone")), [true, false, false]);
    }
}
