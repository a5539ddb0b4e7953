//! Validates an operator's request against the cluster, and stores it as a control command.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Result, bail},
    runtime,
    units::suggestion,
};
use coldlog_format::kafka::Topic;

use crate::{
    cluster::{Heartbeat, MirrorReport, StatusObject},
    config::Config,
    control::{ADMINISTRATIVE, Action, Control, ControlCommand, QUOTA_EXCEEDED, Seek, Target},
    index::{Archive, Index},
    policy::{KeyedSettings, NO_KEY, Pattern, Policy},
};

/// Changing one of these settings can delete archived data or turn off its encryption.
const RISKY_SETTINGS: [&str; 4] = ["retention", "retention_size", "keep_deleted", "encryption_key"];
const MAX_TOPICS_IN_MESSAGE: usize = 10;

/// Issues control commands on behalf of one person or client. A `topic` of `None` means every topic.
pub struct Operator<'a> {
    pub(crate) archive: &'a Archive,
    pub(crate) index: &'a Index,
    pub(crate) control: &'a Control,
    pub(crate) config: Arc<Config>,
    pub(crate) author: String,
    pub(crate) comment: String,
    pub(crate) targets_mirrors: bool,
}

impl Operator<'_> {
    /// Chooses whether pauses, resumes and flushes apply to the mirrors instead of the uploads.
    pub fn for_mirrors(self, targets_mirrors: bool) -> Self {
        Self { targets_mirrors, ..self }
    }

    /// Pauses a topic until it is resumed, or for at most `duration`. An empty `reason` means `ADMINISTRATIVE`.
    pub async fn pause(&self, topic: Option<Topic>, reason: &str, duration: Option<Duration>) -> Result<v1::Change> {
        if reason == QUOTA_EXCEEDED {
            bail!(Config, "only a quota can pause with the reason {QUOTA_EXCEEDED}; set one with `coldlog policy set`");
        }
        if duration.is_some_and(|duration| duration.is_zero()) {
            bail!(Config, "a pause must last longer than zero; to pause until you resume, omit the duration");
        }
        let reason = if reason.is_empty() { ADMINISTRATIVE } else { reason }.into();
        let end =
            |duration: Duration| runtime::now_ms().saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX));
        self.append(Action::Pause { topic: topic_name(topic), reason, until_ms: duration.map(end) }).await
    }

    /// Ends a pause. `from` moves the mirrors to another offset, and is refused for uploads.
    pub async fn resume(&self, topic: Option<Topic>, from: Option<Seek>) -> Result<v1::Change> {
        if from.is_some() && !self.targets_mirrors {
            bail!(Config, "only a mirror can resume from the earliest or the latest offset");
        }
        self.append(Action::Resume { topic: topic_name(topic), from }).await
    }

    /// Starts a flush. The id of the returned command is the id of the job.
    pub async fn flush(&self, topic: Option<Topic>) -> Result<v1::Change> {
        if self.targets_mirrors {
            return self.flush_mirrors(topic_name(topic)).await;
        }
        // A sidecar that is down must report too, because its broker's disk may hold unarchived segments.
        let sidecars: Vec<String> = Heartbeat::read_all(self.archive).await?.into_keys().collect();
        if sidecars.is_empty() {
            bail!(Refused, "no sidecar serves this archive; to archive a log dir without one, run `coldlog tier`");
        }
        if let Some(topic) = &topic
            && !known_topics(self.archive, self.index).await?.contains(topic.as_str())
        {
            bail!(NotFound, "topic {topic} is neither in the archive nor in any sidecar's last heartbeat");
        }
        self.append(Action::Flush { topic: topic_name(topic), sidecars }).await
    }

    async fn flush_mirrors(&self, topic: Option<String>) -> Result<v1::Change> {
        let mut reports = MirrorReport::read_all_or_empty(self.archive).await?;
        reports.retain(|_, report| topic.as_deref().is_none_or(|topic| report.has_topic(topic)));
        if reports.is_empty() {
            let topic = topic.as_deref().unwrap_or("any topic");
            bail!(Refused, "there is no mirror of {topic} to flush; `coldlog status` lists the mirrors");
        }
        self.append(Action::Flush { topic, sidecars: reports.into_keys().collect() }).await
    }

    /// Overrides settings for the topics or sidecars that match `pattern`.
    ///
    /// A setting that can delete data or turn off encryption is refused unless `is_confirmed` is true. If a setting
    /// names a store or an encryption key, that name must mean the same store or key on every live sidecar.
    pub async fn set_overrides(
        &self,
        target: Target,
        pattern: &str,
        settings: BTreeMap<String, String>,
        is_confirmed: bool,
    ) -> Result<v1::Change> {
        if settings.is_empty() {
            bail!(Config, "no settings were given; give at least one key and value");
        }
        let topic_setting = |key: &str| settings.get(key).filter(|_| target == Target::Topics).cloned();
        let store = topic_setting("store");
        let encryption_key = topic_setting("encryption_key").filter(|key| key != NO_KEY);
        let must_check_sidecars = store.is_some() || topic_setting("encryption_key").is_some();
        let is_risky = |(key, value): &(&String, &String)| {
            let mut policy = Policy::default();
            let only_protects = policy.set(key, value).is_ok()
                && (policy.encryption_key.is_some() || key.starts_with("retention") && !policy.retention.is_set());
            RISKY_SETTINGS.contains(&key.as_str()) && !only_protects
        };
        let risk = settings.iter().find(is_risky).map(|(key, value)| format!("{key}={value}"));
        if let Some(key) = settings.keys().find(|key| key.starts_with("index_")) {
            self.check_sidecars_know(key).await?;
        }
        let action = Action::Set { target, r#match: pattern.into(), settings };
        let command = ControlCommand::new(&self.author, &self.comment, action)?;
        self.refuse_unconfirmed(risk.filter(|_| !is_confirmed), pattern).await?;
        if must_check_sidecars {
            self.check_sidecars_have(store.as_deref(), encryption_key.as_deref()).await?;
        }
        self.control.append(command).await
    }

    /// Fails if a sidecar of release 0.1.0 is running. An override of a key that it does not know would stop its uploads.
    async fn check_sidecars_know(&self, key: &str) -> Result<()> {
        let heartbeats = Heartbeat::read_all(self.archive).await?;
        match heartbeats.values().flatten().find(|it| !it.has_stopped && it.commands_in_effect.is_none()) {
            Some(Heartbeat { name, .. }) => bail!(
                Refused,
                "the sidecar {name} does not know {key}, and would stop uploading; upgrade it first, or run `coldlog \
                 forget {name}` if it is retired"
            ),
            None => Ok(()),
        }
    }

    /// Removes the overrides of `keys` that were set with exactly this pattern, or all of them if `keys` is empty.
    pub async fn unset_overrides(
        &self,
        target: Target,
        pattern: &str,
        keys: Vec<String>,
        is_confirmed: bool,
    ) -> Result<v1::Change> {
        let state = self.control.refresh().await?;
        let overrides = state.overrides(target).iter().filter(|setting| setting.pattern.as_str() == pattern);
        let overridden: Vec<&str> = overrides.map(|setting| setting.key.as_str()).collect();
        if overridden.is_empty() {
            bail!(NotFound, "{pattern:?} has no override; `coldlog policy` lists all overrides");
        }
        if let Some(key) = keys.iter().find(|key| !overridden.contains(&key.as_str())) {
            bail!(NotFound, "{pattern:?} has no override of {key:?}; {}", suggestion(key, overridden));
        }
        let keys: Vec<String> = if keys.is_empty() { overridden.into_iter().map(Into::into).collect() } else { keys };
        let risk = keys.iter().find(|key| RISKY_SETTINGS.contains(&key.as_str())).map(|key| format!("unsetting {key}"));
        self.refuse_unconfirmed(risk.filter(|_| !is_confirmed), pattern).await?;
        self.append(Action::Unset { target, r#match: pattern.into(), keys }).await
    }

    async fn append(&self, action: Action) -> Result<v1::Change> {
        let command = ControlCommand::new(&self.author, &self.comment, action)?;
        self.control.append(ControlCommand { mirror: self.targets_mirrors, ..command }).await
    }

    /// Fails if `risk` is set. `risk` describes a risky change that the operator has not confirmed. The error names the
    /// topics that `pattern` matches.
    ///
    /// Callers judge the risk without knowing the setting's current value, because this process may not have the
    /// sidecars' configuration file.
    async fn refuse_unconfirmed(&self, risk: Option<String>, pattern: &str) -> Result<()> {
        let Some(risk) = risk else { return Ok(()) };
        let glob = Pattern::new(pattern)?;
        let known = known_topics(self.archive, self.index).await?;
        let matched: Vec<&str> = known.iter().map(String::as_str).filter(|topic| glob.matches(topic)).collect();
        let count = matched.len();
        let names = matched[..count.min(MAX_TOPICS_IN_MESSAGE)].join(", ");
        let harm = if risk.contains("encryption_key") {
            "turn off encryption"
        } else {
            "delete archived data, if the current value keeps data longer"
        };
        bail!(
            Refused,
            "{risk} can {harm}. The pattern {pattern:?} matches these topics ({count}): {names}. Nothing was changed; \
             pass --yes to confirm"
        )
    }

    /// Checks that every live sidecar has the same store and key under these names. If no sidecar is live, this
    /// process's configuration must have them.
    async fn check_sidecars_have(&self, store: Option<&str>, key: Option<&str>) -> Result<()> {
        let now_ms = runtime::now_ms();
        let mut live = Vec::new();
        for heartbeat in Heartbeat::read_all(self.archive).await?.into_values() {
            live.extend(Some(heartbeat?).filter(|heartbeat| heartbeat.is_live(now_ms)));
        }
        if let Some(store) = store {
            let store_id = |heartbeat: &Heartbeat| match heartbeat.stores.get(store) {
                Some(report) => report.id.map_or(Identity::Unknown, |id| Identity::Known(id.to_string())),
                None => Identity::NotConfigured,
            };
            check_identical(&format!("store {store:?}"), &live, store_id, self.config.store(store).is_some())?;
        }
        if let Some(key) = key {
            let fingerprint = |heartbeat: &Heartbeat| {
                heartbeat.key_fingerprints.get(key).cloned().map_or(Identity::NotConfigured, Identity::Known)
            };
            check_identical(&format!("key {key:?}"), &live, fingerprint, self.config.keys.0.contains_key(key))?;
        }
        Ok(())
    }
}

/// Returns the names of the topics that are in the archive or in a sidecar's heartbeat.
pub async fn known_topics(archive: &Archive, index: &Index) -> Result<BTreeSet<String>> {
    let heartbeats = Heartbeat::read_all(archive).await?;
    let on_brokers = heartbeats.into_values().flatten().flat_map(|heartbeat| heartbeat.topics.into_keys());
    Ok(index.current_topic_names().await?.iter().map(Topic::to_string).chain(on_brokers).collect())
}

/// The store or the key that one sidecar has under a given name.
enum Identity {
    NotConfigured,
    /// The sidecar has the store, but has not read its id yet.
    Unknown,
    /// The store's id or the key's fingerprint.
    Known(String),
}

/// Fails if a live sidecar lacks the store or key that `what` names, or if two sidecars have different ones under that
/// name. If no sidecar is live, it fails unless `is_configured_here` is true.
fn check_identical(
    what: &str,
    live: &[Heartbeat],
    identity: impl Fn(&Heartbeat) -> Identity,
    is_configured_here: bool,
) -> Result<()> {
    let mut lacking = Vec::new();
    let mut known = Vec::new();
    for heartbeat in live {
        match identity(heartbeat) {
            Identity::NotConfigured => lacking.push(heartbeat.name.as_str()),
            Identity::Unknown => {}
            Identity::Known(identity) => known.push((&heartbeat.name, identity)),
        }
    }
    if !lacking.is_empty() {
        let lacking = lacking.join(", ");
        bail!(Refused, "{what} is not configured on {lacking}; add it to each sidecar's configuration file first");
    }
    if live.is_empty() && !is_configured_here {
        bail!(Refused, "{what} is not in this configuration, and no sidecar is live; pass a --config that has it");
    }
    for ((first, first_identity), (second, second_identity)) in known.iter().zip(known.iter().skip(1)) {
        if first_identity != second_identity {
            bail!(Refused, "{what} is not the same on {first} as on {second}; make their configuration files agree");
        }
    }
    Ok(())
}

fn topic_name(topic: Option<Topic>) -> Option<String> {
    topic.map(|topic| topic.to_string())
}
