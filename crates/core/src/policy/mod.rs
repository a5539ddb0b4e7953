//! Topic policies, which set how each topic is stored, retained and rate limited.
//!
//! A policy's storage settings apply only to new uploads. Each stored segment records how it was written.

mod overrides;
mod settings;

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{kafka::Topic, segment::filter::IndexedFields};
use globset::{Glob, GlobMatcher};
pub use overrides::Overrides;
pub(crate) use settings::header_name;
pub use settings::{KeyedSettings, TransferRates};

/// The name of the store that holds the index.
pub const DEFAULT_STORE: &str = "default";
/// The value of `encryption_key` that turns encryption off.
pub const NO_KEY: &str = "none";

/// The settings for one topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// False if new segments are refused. Archived segments stay readable.
    pub enabled: bool,
    /// The name of the store that receives new segments.
    pub store: String,
    /// True if new segments are compressed with zstd.
    pub zstd: bool,
    /// The name of the key that encrypts new segments.
    pub encryption_key: Option<String>,
    /// The fields for which each new segment gets a key filter.
    pub indexed: IndexedFields,
    /// How much of each partition the archive keeps. This does not apply to the plugin's segments.
    pub retention: RetentionLimits,
    /// How much of the archived data a broker is told to keep on its own disk.
    pub keep_local: RetentionLimits,
    /// How long the data of a deleted segment is kept. If this is unset, each deleted segment is kept for the period
    /// that was in effect when it was deleted.
    pub keep_deleted: Option<Duration>,
    /// The topic's rate limits on each sidecar.
    pub rates: TransferRates,
    /// The rate limits for each partition of the topic.
    pub partition_rates: TransferRates,
    /// The limit on the stored bytes of all the topic's partitions together.
    pub quota: Option<u64>,
    /// True if uploads pause while the topic is over its quota. If false, exceeding the quota only raises an alert.
    pub pauses_over_quota: bool,
    /// The limits on mirroring the topic.
    pub mirror: MirrorLimits,
}

/// The limits on mirroring one topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MirrorLimits {
    /// The rate limit on each mirror in bytes per second. 0 means no limit.
    pub byte_rate: u64,
    /// The rate limit on each mirror in records per second. 0 means no limit.
    pub record_rate: u64,
    /// A partition's backlog is skipped once it has more than this many offsets.
    pub skip_after_offsets: Option<u64>,
    /// A partition's backlog is skipped once its oldest record is older than this.
    pub skip_after_time: Option<Duration>,
}

/// Limits on the data to keep. Data that exceeds either limit may be deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RetentionLimits {
    /// The maximum age.
    pub age: Option<Duration>,
    /// The maximum size in bytes.
    pub bytes: Option<u64>,
}

impl RetentionLimits {
    /// Returns true if either limit is set.
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

impl Policy {
    /// Returns true if a writer without this policy would leave data unencrypted, use the wrong store or delete too
    /// early.
    pub fn protects_data(&self) -> bool {
        self.encryption_key.is_some()
            || self.store != DEFAULT_STORE
            || self.keep_deleted.is_some_and(|time| !time.is_zero())
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            enabled: true,
            store: DEFAULT_STORE.into(),
            zstd: false,
            encryption_key: None,
            indexed: IndexedFields::default(),
            retention: RetentionLimits::default(),
            keep_local: RetentionLimits::default(),
            keep_deleted: None,
            rates: TransferRates::default(),
            partition_rates: TransferRates::default(),
            quota: None,
            pauses_over_quota: false,
            mirror: MirrorLimits::default(),
        }
    }
}

/// A glob that matches the names of topics or sidecars.
#[derive(Clone, Debug)]
pub struct Pattern(GlobMatcher);

impl Pattern {
    /// Parses a glob. Text that can match no topic, or that looks like a regular expression, is rejected.
    pub fn new(text: &str) -> Result<Self> {
        let is_invalid = |c: &char| !c.is_ascii_alphanumeric() && !"._-*?[]!{},".contains(*c);
        if text.is_empty() || text.chars().any(|c| is_invalid(&c)) || text.contains(',') && !text.contains('{') {
            bail!(
                Config,
                "{text:?} cannot match any topic; write a glob, such as \"payments.*\" or \"{{orders,refunds}}\""
            );
        }
        if text.starts_with(".*") {
            bail!(Config, "{text:?} looks like a regular expression; write a glob, such as {:?}", &text[1..]);
        }
        Ok(Self(Glob::new(text).map_err(|error| Error::new(Kind::Config, error))?.compile_matcher()))
    }

    /// Returns the glob as it was written.
    pub fn as_str(&self) -> &str {
        self.0.glob().glob()
    }

    /// Returns true if the glob matches the whole name.
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }

    /// Returns true if this glob matches every name that `other` does. Only simple cases are detected.
    fn covers(&self, other: &Self) -> bool {
        let this = self.as_str();
        let other = other.as_str();
        let is_simple = |text: &str| !text.contains(['?', '[', '{']);
        this == "*"
            || this == other
            || (Topic::new(other).is_ok() || is_simple(this) && is_simple(other)) && self.0.is_match(other)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

/// One `[[topics]]` rule of the configuration file.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The topics that the rule matches.
    pub pattern: Pattern,
    /// The rule's line number in the configuration file.
    pub line: usize,
    /// The policy for those topics.
    pub policy: Policy,
}

/// The topic rules of a configuration. The first rule that matches a topic applies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policies {
    /// The rules in the order of the file.
    pub rules: Vec<Rule>,
}

impl Policies {
    /// Returns every rule that matches the topic, in order.
    pub fn matching(&self, topic: &Topic) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.pattern.0.is_match(topic.as_str()))
    }

    /// Returns the policy of the first rule that matches the topic, or the default policy.
    pub fn policy_for(&self, topic: &Topic) -> Policy {
        self.matching(topic).next().map(|rule| rule.policy.clone()).unwrap_or_default()
    }

    /// Returns a warning for each enabled rule that matches none of the topics, and may therefore be mistyped.
    pub fn unmatched(&self, topics: &[Topic]) -> impl Iterator<Item = String> {
        let is_unmatched = |rule: &&Rule| !topics.iter().any(|topic| rule.pattern.0.is_match(topic.as_str()));
        self.rules.iter().filter(|rule| rule.policy.enabled && !topics.is_empty()).filter(is_unmatched).map(|rule| {
            let pattern = rule.pattern.as_str();
            let line = rule.line;
            format!(
                "the rule for {pattern:?} on line {line} matches no archived topic; note that a pattern is a glob, in \
                 which a dot matches only a dot"
            )
        })
    }

    /// Returns a warning for each rule with settings that can never take effect, by line number.
    pub fn warnings(&self) -> BTreeMap<usize, String> {
        let warning = |(position, rule): (usize, &Rule)| {
            let Rule { pattern, line, policy } = rule;
            let earlier = &self.rules[..position];
            let has_upload_settings = policy.store != DEFAULT_STORE || policy.zstd || policy.encryption_key.is_some();
            let reason = match earlier.iter().find(|earlier| earlier.pattern.covers(pattern)) {
                Some(earlier) => {
                    format!(
                        "it has no effect, since {:?} on line {} matches first",
                        earlier.pattern.as_str(),
                        earlier.line
                    )
                }
                None if !policy.enabled && has_upload_settings => {
                    "store, compression and encryption_key have no effect while enabled = false".into()
                }
                None => return None,
            };
            Some((*line, format!("the rule for {:?} on line {line}: {reason}", pattern.as_str())))
        };
        self.rules.iter().enumerate().filter_map(warning).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policies(patterns: &[&str]) -> Policies {
        let rule = |(line, pattern): (usize, &&str)| Rule {
            pattern: Pattern::new(pattern).unwrap(),
            line,
            policy: Policy { store: pattern.to_string(), ..Policy::default() },
        };
        Policies { rules: patterns.iter().enumerate().map(rule).collect() }
    }

    #[test]
    fn the_first_matching_rule_applies_and_a_dot_is_literal() {
        let policies = policies(&["payments.eu", "payments.*", "{a,b}-?"]);
        let cases = [("payments.eu", "payments.eu"), ("payments.us.x", "payments.*"), ("b-1", "{a,b}-?")];
        for (topic, store) in cases.into_iter().chain([("payments-eu", "default"), ("Payments.eu", "default")]) {
            assert_eq!(policies.policy_for(&Topic::new(topic).unwrap()).store, store);
        }
        assert!(policies.warnings().is_empty());
    }

    #[test]
    fn a_rule_that_an_earlier_one_hides_is_found() {
        let warnings = policies(&["pay*", "payments.*", "a?", "a*", "ab", "*", "[xy]z"]).warnings();
        assert_eq!(warnings.into_keys().collect::<Vec<_>>(), [1, 4, 6]);
    }

    #[test]
    fn a_regular_expression_or_a_list_is_refused() {
        for text in ["", "^pay.*$", "a|b", "a,b", "a b", "[a"] {
            assert_eq!(Pattern::new(text).unwrap_err().kind, Kind::Config, "{text}");
        }
    }
}
