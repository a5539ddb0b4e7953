//! What is done with each topic. A policy applies to what is written from now on; what is stored describes itself.

mod overrides;
mod settings;

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::kafka::Topic;
use globset::{Glob, GlobMatcher};
pub use overrides::Overrides;
pub use settings::{Rates, Settings};

pub const DEFAULT_STORE: &str = "default";
/// As an override's `encryption_key`.
pub const NO_KEY: &str = "none";

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub enabled: bool,
    pub store: String,
    pub zstd: bool,
    pub encryption_key: Option<String>,
    /// In the archive, for each partition.
    pub retention: Keep,
    /// On the broker, of what is archived.
    pub keep_local: Keep,
    /// How long the data of a deleted segment stays. If unset, as long as was set when it was deleted.
    pub keep_deleted: Option<Duration>,
    /// On each sidecar.
    pub rates: Rates,
    pub partition_rates: Rates,
    /// In stored bytes, over all of the topic's partitions.
    pub quota: Option<u64>,
    pub pauses_over_quota: bool,
    pub mirror: Mirroring,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mirroring {
    /// A second, on each mirror; 0 is no limit.
    pub byte_rate: u64,
    pub record_rate: u64,
    /// A partition's backlog is skipped once it has more offsets than this, or an older record.
    pub skip_after_offsets: Option<u64>,
    pub skip_after_time: Option<Duration>,
}

/// What passes either limit goes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Keep {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

impl Keep {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

impl Policy {
    /// True if a writer that lacked this policy would expose, misplace or erase data.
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
            retention: Keep::default(),
            keep_local: Keep::default(),
            keep_deleted: None,
            rates: Rates::default(),
            partition_rates: Rates::default(),
            quota: None,
            pauses_over_quota: false,
            mirror: Mirroring::default(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pattern(GlobMatcher);

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        let is_invalid = |c: &char| !c.is_ascii_alphanumeric() && !"._-*?[]!{},".contains(*c);
        if text.is_empty() || text.chars().any(|c| is_invalid(&c)) || text.contains(',') && !text.contains('{') {
            bail!(
                Config,
                "{text:?} can match no topic; write a glob, such as \"payments.*\" or \"{{orders,refunds}}\""
            );
        }
        if text.starts_with(".*") {
            bail!(Config, "{text:?} looks like a regular expression; write a glob, such as {:?}", &text[1..]);
        }
        Ok(Self(Glob::new(text).map_err(|error| Error::new(Kind::Config, error))?.compile_matcher()))
    }

    pub fn as_str(&self) -> &str {
        self.0.glob().glob()
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }

    /// True only where that is plain to see.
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

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub pattern: Pattern,
    /// In the configuration file.
    pub line: usize,
    pub policy: Policy,
}

/// The first rule that matches wins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policies {
    pub rules: Vec<Rule>,
}

impl Policies {
    pub fn matching(&self, topic: &Topic) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.pattern.0.is_match(topic.as_str()))
    }

    pub fn of(&self, topic: &Topic) -> Policy {
        self.matching(topic).next().map(|rule| rule.policy.clone()).unwrap_or_default()
    }

    /// A warning for each rule that none of the topics gets, which may be mistyped.
    pub fn unmatched(&self, topics: &[Topic]) -> impl Iterator<Item = String> {
        let is_unmatched = |rule: &&Rule| !topics.iter().any(|topic| rule.pattern.0.is_match(topic.as_str()));
        self.rules.iter().filter(|rule| rule.policy.enabled && !topics.is_empty()).filter(is_unmatched).map(|rule| {
            let pattern = rule.pattern.as_str();
            let line = rule.line;
            format!("the rule for {pattern:?} on line {line} matches no archived topic; in a glob, a dot is a dot")
        })
    }

    /// Settings that can have no effect on any topic, by the line of their rule.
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
    fn the_first_match_wins_and_a_dot_is_a_dot() {
        let policies = policies(&["payments.eu", "payments.*", "{a,b}-?"]);
        let cases = [("payments.eu", "payments.eu"), ("payments.us.x", "payments.*"), ("b-1", "{a,b}-?")];
        for (topic, store) in cases.into_iter().chain([("payments-eu", "default"), ("Payments.eu", "default")]) {
            assert_eq!(policies.of(&Topic::new(topic).unwrap()).store, store);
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
