//! The stored form of a control command. Commands are never rewritten, so concurrent commands all take effect.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::kafka::Topic;
use serde::{Deserialize, Serialize};

use crate::policy::{KeyedSettings, Pattern, Policy, TransferRates};

/// The reason code of a pause for which the operator gave none.
pub const ADMINISTRATIVE: &str = "ADMINISTRATIVE";
/// The reason code of a pause that a quota caused. Operators cannot use it.
pub const QUOTA_EXCEEDED: &str = "STORAGE_QUOTA_EXCEEDED";
const MAX_TEXT_BYTES: usize = 1000;
/// How long a flush is tracked. A flush is open during this time, and has expired afterwards.
const FLUSH_LIFETIME_MS: i64 = 24 * 3600 * 1000;

/// One control command, with its author and time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControlCommand {
    pub at_ms: i64,
    /// The author, as the caller named it.
    pub by: String,
    pub comment: String,
    /// True if a pause, resume or flush applies to the mirrors instead of the uploads.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mirror: bool,
    #[serde(flatten)]
    pub action: Action,
}

/// The effect of a control command. A `topic` of `None` means every topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    /// Overrides settings of the configuration file.
    Set {
        target: Target,
        /// The name or glob that selects the topics or sidecars.
        r#match: String,
        settings: BTreeMap<String, String>,
    },
    /// Removes overrides.
    Unset {
        target: Target,
        /// The name or glob that selects the topics or sidecars.
        r#match: String,
        keys: Vec<String>,
    },
    /// Pauses uploads or mirrors, until `until_ms` if that is set.
    Pause { topic: Option<String>, reason: String, until_ms: Option<i64> },
    /// Ends a pause. With `from`, it also moves the mirrors to another offset.
    Resume {
        topic: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        from: Option<Seek>,
    },
    /// Starts a flush. `sidecars` names the sidecars or mirrors that must report before the flush is done.
    Flush { topic: Option<String>, sidecars: Vec<String> },
    /// Records, for `coldlog policy history`, that a quota began or stopped pausing a topic. The command itself pauses
    /// nothing, because each sidecar enforces quotas from its own listing of the index.
    Quota { topic: String, paused: bool },
}

/// The kind of name that an override matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The override changes topics' policies.
    Topics,
    /// The override changes sidecars' rate limits.
    Sidecars,
}

/// The offset from which a mirror resumes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seek {
    /// The mirror goes back for the records that it skipped.
    Earliest,
    /// The mirror skips its backlog.
    Latest,
}

impl Seek {
    /// Parses `earliest` or `latest`, ignoring case.
    pub fn parse(text: &str) -> Result<Self> {
        match [Self::Earliest, Self::Latest].into_iter().find(|seek| seek.name().eq_ignore_ascii_case(text)) {
            Some(seek) => Ok(seek),
            None => bail!(Config, "{text:?} must be \"earliest\" or \"latest\""),
        }
    }

    /// Returns `earliest` or `latest`.
    pub fn name(self) -> &'static str {
        if self == Self::Earliest { "earliest" } else { "latest" }
    }
}

/// Returns the id for a new command: `<highest sequence number + 1>-<random>`. `highest` is the highest id that this
/// process has seen, so the new command sorts after all commands that the process knows.
pub fn next_id(highest: Option<&str>) -> String {
    format!("{:010}-{:08x}", highest.and_then(sequence_number).unwrap_or(0) + 1, runtime::random() as u32)
}

/// Returns the sequence number in a command id, or `None` if the text is not a command id.
pub fn sequence_number(id: &str) -> Option<u64> {
    let (number, random) = id.split_once('-')?;
    let number = number.parse::<u32>().ok()?;
    let random = u32::from_str_radix(random, 16).ok()?;
    (format!("{number:010}-{random:08x}") == id).then_some(number.into())
}

impl Target {
    /// Returns the target that the `--sidecars` flag, or the gRPC field of that name, selects.
    pub fn from_sidecars_flag(is_sidecars: bool) -> Self {
        if is_sidecars { Self::Sidecars } else { Self::Topics }
    }
}

impl ControlCommand {
    /// Creates and validates a command with the current time.
    pub fn new(by: &str, comment: &str, action: Action) -> Result<Self> {
        let command = Self { at_ms: runtime::now_ms(), by: by.into(), comment: comment.into(), mirror: false, action };
        command.validate().map(|()| command)
    }

    /// Parses and validates a stored command.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let command: Self = serde_json::from_slice(bytes).map_err(|error| Error::new(Kind::Invalid, error))?;
        command.validate().map(|()| command)
    }

    /// Returns true if a flush that began with this command is too old to be tracked any longer.
    pub fn is_past_flush_lifetime(&self, now_ms: i64) -> bool {
        now_ms.saturating_sub(self.at_ms) > FLUSH_LIFETIME_MS
    }

    fn validate(&self) -> Result<()> {
        check_text(&self.by).context("the author")?;
        check_text(&self.comment).context("the comment")?;
        match &self.action {
            Action::Set { target, r#match, settings } => {
                check_text(r#match).and_then(|()| Pattern::new(r#match))?;
                for (key, value) in settings {
                    let set = check_text(value).and_then(|()| match target {
                        Target::Topics => Policy::default().set(key, value),
                        Target::Sidecars => TransferRates::default().set(key, value),
                    });
                    set.context(key.escape_debug())?;
                }
            }
            Action::Pause { reason, .. } => {
                let is_code = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
                if !(1..=64).contains(&reason.len()) || !reason.chars().all(is_code) {
                    bail!(
                        Config,
                        "the reason must be a code of 1 to 64 characters from `A-Z 0-9 _`, such as MAINTENANCE; put \
                         free text in the comment"
                    );
                }
            }
            _ => {}
        }
        self.action.topic().map(Topic::new).transpose().map(drop)
    }

    /// Converts the command to the message that `coldlog policy history` shows.
    pub fn to_proto(&self, id: &str) -> v1::Change {
        let Self { at_ms, by, comment, mirror, action } = self.clone();
        let r#match = action.topic().unwrap_or("*").into();
        let base = v1::Change { id: id.into(), at_ms, by, comment, mirror, r#match, ..Default::default() };
        let override_change = |action: &str, target, r#match, settings| v1::Change {
            action: action.into(),
            sidecars: target == Target::Sidecars,
            r#match,
            settings,
            ..base.clone()
        };
        match action {
            Action::Set { target, r#match, settings } => override_change("set", target, r#match, settings),
            Action::Unset { target, r#match, keys } => {
                override_change("unset", target, r#match, keys.into_iter().map(|key| (key, String::new())).collect())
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

/// Checks that text is safe to print to terminals and logs.
fn check_text(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        bail!(Config, "the text must be one line of at most {MAX_TEXT_BYTES} bytes, with no control characters");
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
            let command = ControlCommand::decode(stored.as_bytes()).unwrap();
            assert_eq!(serde_json::to_string(&command).unwrap(), stored);
            let message = command.to_proto("id");
            assert_eq!((&*message.action, &*message.r#match), (action, subject));
        }
    }

    #[test]
    fn ids_ascend_and_other_object_names_are_not_ids() {
        assert_eq!(sequence_number(&next_id(Some("0000000009-00c0ffee"))), Some(10));
        for name in ["", "9-00c0ffee", "0000000009-00C0FFEE", "0000000009-00c0ffee.tmp", "+000000009-00c0ffee"] {
            assert_eq!(sequence_number(name), None, "{name}");
        }
    }
}
