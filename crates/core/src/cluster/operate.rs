//! An operator's changes, checked against the cluster and stored. The commands and `Admin` both come here.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Result, bail},
    runtime,
    units::advice,
};
use coldlog_format::kafka::Topic;

use super::{heartbeat::Heartbeat, mirrors::Report};
use crate::{
    control::{ADMINISTRATIVE, Action, QUOTA_EXCEEDED, Record, Seek, Target},
    node::Node,
    policy::{NO_KEY, Pattern, Policy, Settings},
};

const GUARDS_DATA: [&str; 4] = ["retention", "retention_size", "keep_deleted", "encryption_key"];
const TOPICS_NAMED: usize = 10;

pub struct Operator<'a> {
    pub node: &'a Node,
    pub name: String,
    pub comment: String,
    /// Whether pauses, resumes and flushes are for the mirrors.
    pub mirror: bool,
}

impl Operator<'_> {
    pub fn of_mirrors(self, mirror: bool) -> Self {
        Self { mirror, ..self }
    }

    pub async fn pause(&self, topic: Option<Topic>, reason: &str, duration: Option<Duration>) -> Result<v1::Change> {
        if reason == QUOTA_EXCEEDED {
            bail!(Config, "only a quota pauses for {QUOTA_EXCEEDED}; set one with `coldlog policy set`");
        }
        if duration.is_some_and(|duration| duration.is_zero()) {
            bail!(Config, "a pause of no time does nothing; for one with no end, give no time");
        }
        let reason = if reason.is_empty() { ADMINISTRATIVE } else { reason }.into();
        let end =
            |duration: Duration| runtime::now_ms().saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX));
        self.append(Action::Pause { topic: name(topic), reason, until_ms: duration.map(end) }).await
    }

    pub async fn resume(&self, topic: Option<Topic>, from: Option<Seek>) -> Result<v1::Change> {
        if from.is_some() && !self.mirror {
            bail!(Config, "only a mirror can resume from the earliest or the latest offset");
        }
        self.append(Action::Resume { topic: name(topic), from }).await
    }

    pub async fn flush(&self, topic: Option<Topic>) -> Result<v1::Change> {
        if self.mirror {
            return self.flush_mirrors(name(topic)).await;
        }
        // A sidecar that is down counts too, since its broker's disk may hold anything.
        let sidecars: Vec<String> = Heartbeat::read_all(&self.node.archive).await?.into_keys().collect();
        if sidecars.is_empty() {
            bail!(Refused, "no sidecar serves this archive; to archive a log dir without one, run `coldlog tier`");
        }
        if let Some(topic) = &topic
            && !known_topics(self.node).await?.contains(topic.as_str())
        {
            bail!(NotFound, "neither the archive nor any sidecar's last heartbeat has a topic {topic}");
        }
        self.append(Action::Flush { topic: name(topic), sidecars }).await
    }

    async fn flush_mirrors(&self, topic: Option<String>) -> Result<v1::Change> {
        let mut reports = Report::read_all(&self.node.archive).await?;
        reports.retain(|_, report| topic.as_deref().is_none_or(|topic| report.mirrors(topic)));
        if reports.is_empty() {
            bail!(Refused, "`coldlog status` shows no mirror of {}", topic.as_deref().unwrap_or("any topic"));
        }
        self.append(Action::Flush { topic, sidecars: reports.into_keys().collect() }).await
    }

    pub async fn set(
        &self,
        target: Target,
        pattern: &str,
        settings: BTreeMap<String, String>,
        is_confirmed: bool,
    ) -> Result<v1::Change> {
        if settings.is_empty() {
            bail!(Config, "there is nothing to set");
        }
        let [store, key] =
            ["store", "encryption_key"].map(|key| settings.get(key).filter(|_| target == Target::Topics).cloned());
        let is_risky = |(key, value): &(&String, &String)| {
            let mut policy = Policy::default();
            let only_protects = policy.set(key, value).is_ok()
                && (policy.encryption_key.is_some() || key.starts_with("retention") && !policy.retention.is_set());
            GUARDS_DATA.contains(&key.as_str()) && !only_protects
        };
        let risk = settings.iter().find(is_risky).map(|(key, value)| format!("{key}={value}"));
        let record = Record::new(&self.name, &self.comment, Action::Set { target, r#match: pattern.into(), settings })?;
        self.check_confirmed(risk.filter(|_| !is_confirmed), pattern).await?;
        if store.is_some() || key.is_some() {
            self.check_all_have(store.as_deref(), key.as_deref().filter(|key| *key != NO_KEY)).await?;
        }
        self.node.control.append(record).await
    }

    /// No keys means all.
    pub async fn unset(
        &self,
        target: Target,
        pattern: &str,
        keys: Vec<String>,
        is_confirmed: bool,
    ) -> Result<v1::Change> {
        let state = self.node.control.refresh().await?;
        let overrides = state.overrides(target).iter().filter(|set| set.pattern.as_str() == pattern);
        let set: Vec<&str> = overrides.map(|set| set.key.as_str()).collect();
        if set.is_empty() {
            bail!(NotFound, "{pattern:?} has no override; `coldlog policy` lists them");
        }
        if let Some(key) = keys.iter().find(|key| !set.contains(&key.as_str())) {
            bail!(NotFound, "{pattern:?} has no override of {key:?}; {}", advice(key, set));
        }
        let keys: Vec<String> = if keys.is_empty() { set.into_iter().map(Into::into).collect() } else { keys };
        let risk = keys.iter().find(|key| GUARDS_DATA.contains(&key.as_str())).map(|key| format!("unsetting {key}"));
        self.check_confirmed(risk.filter(|_| !is_confirmed), pattern).await?;
        self.append(Action::Unset { target, r#match: pattern.into(), keys }).await
    }

    async fn append(&self, action: Action) -> Result<v1::Change> {
        self.node
            .control
            .append(Record { mirror: self.mirror, ..Record::new(&self.name, &self.comment, action)? })
            .await
    }

    /// By the key alone, since this process may not have the sidecars' file to compare with.
    async fn check_confirmed(&self, risk: Option<String>, pattern: &str) -> Result<()> {
        let Some(risk) = risk else { return Ok(()) };
        let glob = Pattern::new(pattern)?;
        let known = known_topics(self.node).await?;
        let matched: Vec<&str> = known.iter().map(String::as_str).filter(|topic| glob.matches(topic)).collect();
        let count = matched.len();
        let names = matched[..matched.len().min(TOPICS_NAMED)].join(", ");
        bail!(
            Refused,
            "{risk} can delete archived data or end its encryption, whatever the file says. Topics that {pattern:?} matches now: {count} ({names}). Confirm it with --yes"
        )
    }

    /// With no live sidecar, this process's own file stands in.
    async fn check_all_have(&self, store: Option<&str>, key: Option<&str>) -> Result<()> {
        let now_ms = runtime::now_ms();
        let mut live = Vec::new();
        for beat in Heartbeat::read_all(&self.node.archive).await?.into_values() {
            live.extend(Some(beat?).filter(|beat| beat.is_live(now_ms)));
        }
        let config = self.node.config();
        if let Some(store) = store {
            let has = |beat: &Heartbeat| beat.stores.get(store).map(|report| report.id.map(|id| id.to_string()));
            check_alike(&format!("store {store:?}"), &live, has, config.store(store).is_some())?;
        }
        if let Some(key) = key {
            let has = |beat: &Heartbeat| beat.keys.get(key).cloned().map(Some);
            check_alike(&format!("key {key:?}"), &live, has, config.keys.0.contains_key(key))?;
        }
        Ok(())
    }
}

/// In the archive, or on a broker.
pub async fn known_topics(node: &Node) -> Result<BTreeSet<String>> {
    let on_brokers =
        Heartbeat::read_all(&node.archive).await?.into_values().flatten().flat_map(|beat| beat.topics.into_keys());
    Ok(node.index.current_topic_names().await?.iter().map(Topic::to_string).chain(on_brokers).collect())
}

pub async fn forget(node: &Node, sidecar: &str) -> Result<()> {
    match Report::read_all(&node.archive).await?.get(sidecar) {
        Some(report) if report.is_live(runtime::now_ms()) => bail!(Refused, "mirror {sidecar} is live; stop it first"),
        Some(_) => return Report::delete(&node.archive, sidecar).await,
        None => {}
    }
    let beats = Heartbeat::read_all(&node.archive).await?;
    match beats.get(sidecar) {
        None => {
            bail!(
                NotFound,
                "no sidecar or mirror is named {sidecar:?}; {}",
                advice(sidecar, beats.keys().map(String::as_str))
            )
        }
        Some(Ok(beat)) if beat.is_live(runtime::now_ms()) => bail!(Refused, "sidecar {sidecar} is live; stop it first"),
        Some(_) => Heartbeat::delete(&node.archive, sidecar).await,
    }
}

/// `has` gives what tells the thing from another of its name, where a sidecar has it and knows that.
fn check_alike(
    what: &str,
    live: &[Heartbeat],
    has: impl Fn(&Heartbeat) -> Option<Option<String>>,
    is_in_file: bool,
) -> Result<()> {
    let lacking: Vec<&str> = live.iter().filter(|beat| has(beat).is_none()).map(|beat| beat.name.as_str()).collect();
    if !lacking.is_empty() {
        bail!(Refused, "{what} is not configured on {}; add it to each sidecar's file first", lacking.join(", "));
    }
    if live.is_empty() && !is_in_file {
        bail!(Refused, "{what} is not in this configuration, and no sidecar is live");
    }
    let known: Vec<_> = live.iter().filter_map(|beat| Some((&beat.name, has(beat)??))).collect();
    match known.windows(2).find(|pair| pair[0].1 != pair[1].1) {
        Some(pair) => bail!(Refused, "{what} is not the same on {} as on {}", pair[0].0, pair[1].0),
        None => Ok(()),
    }
}

fn name(topic: Option<Topic>) -> Option<String> {
    topic.map(|topic| topic.to_string())
}
