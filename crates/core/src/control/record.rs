//! One change by an operator, as it is stored. Records are never rewritten, so changes at one moment all count.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::kafka::Topic;
use serde::{Deserialize, Serialize};

use crate::policy::{Pattern, Policy, Rates, Settings};

pub const ADMINISTRATIVE: &str = "ADMINISTRATIVE";
pub const QUOTA_EXCEEDED: &str = "STORAGE_QUOTA_EXCEEDED";
const MAX_TEXT_BYTES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub at_ms: i64,
    pub by: String,
    pub comment: String,
    /// Whether a pause, a resume or a flush is for the mirrors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mirror: bool,
    #[serde(flatten)]
    pub action: Action,
}

/// No topic means all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Set {
        target: Target,
        r#match: String,
        settings: BTreeMap<String, String>,
    },
    Unset {
        target: Target,
        r#match: String,
        keys: Vec<String>,
    },
    Pause {
        topic: Option<String>,
        reason: String,
        until_ms: Option<i64>,
    },
    Resume {
        topic: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        from: Option<Seek>,
    },
    /// With the sidecars or mirrors that have to report.
    Flush {
        topic: Option<String>,
        sidecars: Vec<String>,
    },
    /// For the history alone: each sidecar judges a quota by the index.
    Quota {
        topic: String,
        paused: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Topics,
    Sidecars,
}

/// Where a mirror resumes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seek {
    Earliest,
    Latest,
}

impl Seek {
    pub fn parse(text: &str) -> Result<Self> {
        match [Self::Earliest, Self::Latest].into_iter().find(|seek| seek.name().eq_ignore_ascii_case(text)) {
            Some(seek) => Ok(seek),
            None => bail!(Config, "{text:?} should be \"earliest\" or \"latest\""),
        }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Earliest { "earliest" } else { "latest" }
    }
}

/// `<highest seen + 1>-<random>`, so a change sorts after every one that its author could know of.
pub fn next_id(highest: Option<&str>) -> String {
    format!("{:010}-{:08x}", highest.and_then(number_of).unwrap_or(0) + 1, runtime::random() as u32)
}

/// None if it is no record's name.
pub fn number_of(id: &str) -> Option<u64> {
    let (number, random) = id.split_once('-')?;
    let number = number.parse::<u32>().ok()?;
    let random = u32::from_str_radix(random, 16).ok()?;
    (format!("{number:010}-{random:08x}") == id).then_some(number.into())
}

impl Target {
    pub fn of(is_sidecars: bool) -> Self {
        if is_sidecars { Self::Sidecars } else { Self::Topics }
    }
}

impl Record {
    pub fn new(by: &str, comment: &str, action: Action) -> Result<Self> {
        let record = Self { at_ms: runtime::now_ms(), by: by.into(), comment: comment.into(), mirror: false, action };
        record.check().map(|()| record)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let record: Self = serde_json::from_slice(bytes).map_err(|error| Error::new(Kind::Invalid, error))?;
        record.check().map(|()| record)
    }

    fn check(&self) -> Result<()> {
        check_text(&self.by).context("the author")?;
        check_text(&self.comment).context("the comment")?;
        match &self.action {
            Action::Set { target, r#match, settings } => {
                check_text(r#match).and_then(|()| Pattern::new(r#match))?;
                for (key, value) in settings {
                    let set = check_text(value).and_then(|()| match target {
                        Target::Topics => Policy::default().set(key, value),
                        Target::Sidecars => Rates::default().set(key, value),
                    });
                    set.context(key.escape_debug())?;
                }
            }
            Action::Pause { reason, .. } => {
                let is_code = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
                if !(1..=64).contains(&reason.len()) || !reason.chars().all(is_code) {
                    bail!(
                        Config,
                        "a reason is a code of 1 to 64 of `A-Z 0-9 _`, such as MAINTENANCE; words go in the comment"
                    );
                }
            }
            _ => {}
        }
        self.action.topic().map(Topic::new).transpose().map(drop)
    }

    pub fn message(&self, id: &str) -> v1::Change {
        let Self { at_ms, by, comment, mirror, action } = self.clone();
        let r#match = action.topic().unwrap_or("*").into();
        let base = v1::Change { id: id.into(), at_ms, by, comment, mirror, r#match, ..Default::default() };
        let of_policy = |action: &str, target, r#match, settings| v1::Change {
            action: action.into(),
            sidecars: target == Target::Sidecars,
            r#match,
            settings,
            ..base.clone()
        };
        match action {
            Action::Set { target, r#match, settings } => of_policy("set", target, r#match, settings),
            Action::Unset { target, r#match, keys } => {
                of_policy("unset", target, r#match, keys.into_iter().map(|key| (key, String::new())).collect())
            }
            Action::Pause { reason, until_ms, .. } => v1::Change { action: "pause".into(), reason, until_ms, ..base },
            Action::Resume { from, .. } => {
                v1::Change { action: "resume".into(), from: from.map_or("", Seek::name).into(), ..base }
            }
            Action::Flush { .. } => v1::Change { action: "flush".into(), ..base },
            Action::Quota { paused, .. } => {
                let action = if paused { "pause" } else { "resume" }.into();
                v1::Change { action, reason: QUOTA_EXCEEDED.into(), ..base }
            }
        }
    }
}

impl Action {
    fn topic(&self) -> Option<&str> {
        match self {
            Self::Pause { topic, .. } | Self::Resume { topic, .. } | Self::Flush { topic, .. } => topic.as_deref(),
            Self::Quota { topic, .. } => Some(topic),
            Self::Set { .. } | Self::Unset { .. } => None,
        }
    }
}

/// It is printed to terminals and logs.
fn check_text(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        bail!(Config, "it should be one line of at most {MAX_TEXT_BYTES} bytes, with no control characters");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stored_form_stays_readable() {
        for (stored, action, subject) in [
            (r#""action":"set","target":"topics","match":"a*","settings":{"quota":"1GiB"}"#, "set", "a*"),
            (r#""action":"unset","target":"sidecars","match":"b","keys":["upload_rate"]"#, "unset", "b"),
            (r#""action":"pause","topic":null,"reason":"ADMINISTRATIVE","until_ms":9"#, "pause", "*"),
            (r#""action":"resume","topic":"a""#, "resume", "a"),
            (r#""mirror":true,"action":"resume","topic":"a","from":"latest""#, "resume", "a"),
            (r#""action":"flush","topic":"a","sidecars":["b"]"#, "flush", "a"),
            (r#""action":"quota","topic":"a","paused":true"#, "pause", "a"),
        ] {
            let stored = format!(r#"{{"at_ms":1,"by":"me","comment":"",{stored}}}"#);
            let record = Record::decode(stored.as_bytes()).unwrap();
            assert_eq!(serde_json::to_string(&record).unwrap(), stored);
            let message = record.message("id");
            assert_eq!((&*message.action, &*message.r#match), (action, subject));
        }
    }

    #[test]
    fn ids_ascend_and_strays_are_no_ids() {
        assert_eq!(number_of(&next_id(Some("0000000009-00c0ffee"))), Some(10));
        for stray in ["", "9-00c0ffee", "0000000009-00C0FFEE", "0000000009-00c0ffee.tmp", "+000000009-00c0ffee"] {
            assert_eq!(number_of(stray), None, "{stray}");
        }
    }
}
