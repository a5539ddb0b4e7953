//! Decides whether a process may write to the archive, from the facts that the archive keeps about itself.
//!
//! A writer must belong to the cluster that owns the archive, have topic rules if the archive needs them, and have the
//! same bytes for each key as the writers before it. An archive that lacks a fact gains it from its first writer.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::ClusterId,
    segment::{ArchiveFact, layout},
};
use coldlog_store::Filter;
use tokio::time::Instant;

use super::{Archive, Index, Setup};

/// A takeover stops the former owner's writes within this time.
const LISTING_LASTS: Duration = Duration::from_secs(5);
/// A takeover that no cluster uses must not leave the archive open to a later mistake.
pub const TAKEOVER_LASTS: Duration = Duration::from_secs(24 * 3600);
/// How many segments are tried with a key that has no fingerprint yet.
const KEY_SAMPLES: usize = 32;

/// What the facts about the whole archive add up to.
#[derive(Debug, Default)]
pub struct ArchiveFacts(BTreeSet<ArchiveFact>);

impl ArchiveFacts {
    /// The cluster that owns the archive, if one has claimed it.
    pub fn owner(&self) -> Option<&ClusterId> {
        self.claim().map(|(.., cluster)| cluster)
    }

    /// When the owner took the archive over from another cluster, if it did.
    pub fn taken_over_ms(&self) -> Option<i64> {
        self.claim().filter(|(number, ..)| *number > 1).map(|(_, Reverse(at_ms), _)| at_ms)
    }

    fn claim(&self) -> Option<(u32, Reverse<i64>, &ClusterId)> {
        let claims = self.0.iter().filter_map(|fact| match fact {
            ArchiveFact::Owner { number, at_ms, cluster } => Some((*number, Reverse(*at_ms), cluster)),
            _ => None,
        });
        claims.max()
    }

    fn next_claim(&self) -> u32 {
        self.claim().map_or(1, |(number, ..)| number.saturating_add(1))
    }

    fn allows_takeover(&self) -> bool {
        let is_open = |at_ms: i64| runtime::now_ms().saturating_sub(at_ms) < TAKEOVER_LASTS.as_millis() as i64;
        let next = self.next_claim();
        self.0
            .iter()
            .any(|fact| matches!(*fact, ArchiveFact::Takeover { number, at_ms } if number == next && is_open(at_ms)))
    }

    fn fingerprints(&self, key_name: &str) -> Vec<&str> {
        let wanted = ArchiveFact::key_name_digest(key_name);
        let fingerprints = self.0.iter().filter_map(|fact| match fact {
            ArchiveFact::Key { name_digest, fingerprint } if *name_digest == wanted => Some(fingerprint.as_str()),
            _ => None,
        });
        fingerprints.collect()
    }

    /// Refuses a writer, or returns the facts that it has to record first.
    pub fn check(&self, setup: &Setup, cluster: Option<&ClusterId>) -> Result<Vec<ArchiveFact>> {
        let mut missing = Vec::from_iter(self.check_cluster(cluster)?);
        missing.extend(self.check_policy(setup)?);
        missing.extend(self.check_keys(setup)?);
        Ok(missing)
    }

    /// Refuses a cluster that does not own the archive, or returns the claim that it has to record first.
    pub fn check_cluster(&self, cluster: Option<&ClusterId>) -> Result<Option<ArchiveFact>> {
        let Some(cluster) = cluster.filter(|cluster| self.owner() != Some(cluster)) else { return Ok(None) };
        if let Some(owner) = self.owner().filter(|_| !self.allows_takeover()) {
            let is_own_claim =
                |fact: &ArchiveFact| matches!(fact, ArchiveFact::Owner { cluster: it, .. } if it == cluster);
            if self.taken_over_ms().is_some() && self.0.iter().any(is_own_claim) {
                bail!(
                    Refused,
                    "Kafka cluster {owner} has taken the archive over from cluster {cluster}, which may no longer write \
                     to it. Tier what is left of {cluster} into another archive, and restore it from there. \
                     `coldlog init --take-over` would stop the uploads of {owner}"
                );
            }
            bail!(
                Refused,
                "the archive belongs to Kafka cluster {owner}, so cluster {cluster} may not write to it. Give this \
                 cluster an archive of its own or, if it replaces the other, run `coldlog init --take-over`"
            );
        }
        Ok(Some(ArchiveFact::Owner { number: self.next_claim(), at_ms: runtime::now_ms(), cluster: cluster.clone() }))
    }

    fn check_policy(&self, setup: &Setup) -> Result<Option<ArchiveFact>> {
        let rules = &setup.policies.rules;
        let is_required = self.0.contains(&ArchiveFact::PolicyRequired);
        if is_required && rules.is_empty() {
            bail!(
                Refused,
                "no topic rules are loaded, but the archive was written with rules that set encryption_key, store \
                 or keep_deleted. Pass --config with the archive's file instead of --store. If no topic needs a rule any more, \
                 keep one [[topics]] rule with only match = \"*\""
            );
        }
        Ok((!is_required && rules.iter().any(|rule| rule.policy.protects_data()))
            .then_some(ArchiveFact::PolicyRequired))
    }

    fn check_keys(&self, setup: &Setup) -> Result<Vec<ArchiveFact>> {
        let configured: Vec<String> = setup.keys.0.values().map(|key| key.fingerprint()).collect();
        let mut missing = Vec::new();
        for (name, own) in setup.keys.0.keys().zip(&configured) {
            let recorded = self.fingerprints(name);
            if recorded.is_empty() || recorded.contains(&own.as_str()) {
                continue;
            }
            // A name may get new bytes while the old bytes stay configured under another name.
            if !recorded.iter().all(|recorded| configured.iter().any(|configured| configured == recorded)) {
                return Err(wrong_key(name));
            }
            missing.push(key_fact(name, own.clone()));
        }
        Ok(missing)
    }
}

fn key_fact(name: &str, fingerprint: String) -> ArchiveFact {
    ArchiveFact::Key { name_digest: ArchiveFact::key_name_digest(name), fingerprint }
}

fn wrong_key(name: &str) -> coldlog_common::error::Error {
    Error::new(
        Kind::Refused,
        format!(
            "key `{name}` has other bytes than the key that encrypted the archive's segments under that name. Put the \
         original bytes back, and give a new key a new name"
        ),
    )
}

impl Archive {
    /// Lists the facts about the whole archive.
    pub async fn facts(&self) -> Result<Arc<ArchiveFacts>> {
        let began = Instant::now();
        let names = self.list(layout::FACTS, Filter::All).await.context("cannot list the archive's owner and keys")?;
        let mut listed = self.facts.lock();
        // Facts are never deleted, so those of a listing that overtook this one are kept.
        let known = listed.iter().flat_map(|(_, known)| known.0.iter().cloned());
        let facts =
            Arc::new(ArchiveFacts(names.iter().filter_map(|name| ArchiveFact::parse(name)).chain(known).collect()));
        *listed = Some((began, facts.clone()));
        Ok(facts)
    }

    /// The last listing of the facts. A process that only reads has none.
    pub fn known_facts(&self) -> Option<Arc<ArchiveFacts>> {
        self.facts.lock().as_ref().map(|(_, facts)| facts.clone())
    }

    async fn recent_facts(&self) -> Result<Arc<ArchiveFacts>> {
        let recent = self.facts.lock().clone().filter(|(listed, _)| listed.elapsed() < LISTING_LASTS);
        match recent {
            Some((_, facts)) => Ok(facts),
            None => self.facts().await,
        }
    }

    async fn record_facts(&self, facts: &[ArchiveFact]) -> Result<Arc<ArchiveFacts>> {
        self.check().await?;
        for fact in facts {
            self.default_store().put(&format!("{}{fact}", layout::FACTS), Bytes::new()).await?;
        }
        self.facts().await
    }

    /// Must pass before a process adds or deletes records. `cluster` is the writer's, where that is known.
    pub async fn admit_writer(&self, cluster: Option<&ClusterId>) -> Result<()> {
        let setup = self.setup();
        if self.recent_facts().await?.check(&setup, cluster).is_ok_and(|missing| missing.is_empty()) {
            return Ok(());
        }
        let missing = self.facts().await?.check(&setup, cluster)?;
        if !missing.is_empty() {
            // Another cluster may have made its claim at the same time.
            self.record_facts(&missing).await?.check(&setup, cluster)?;
        }
        Ok(())
    }

    /// Must pass before a data key is wrapped with the named key. The key's first use records its fingerprint.
    pub async fn admit_key(self: &Arc<Self>, setup: &Setup, name: &str) -> Result<()> {
        let Some(key) = setup.keys.0.get(name) else { bail!(Refused, "key `{name}` is not configured") };
        let mut facts = self.recent_facts().await?;
        if facts.fingerprints(name).is_empty() {
            self.check_key_against_segments(setup, name).await?;
            facts = self.record_facts(&[key_fact(name, key.fingerprint())]).await?;
        }
        facts.check_keys(setup).map(drop)
    }

    /// An archive can have encrypted segments and no fingerprint yet. Wrong bytes must not become the recorded ones.
    async fn check_key_against_segments(self: &Arc<Self>, setup: &Setup, name: &str) -> Result<()> {
        let index = Index::new(self.clone());
        let mut topics = index.topic_names().await?;
        topics.retain(|topic| self.policy(topic).encryption_key.as_deref() == Some(name));
        let mut has_failed = false;
        let mut samples = 0;
        'topics: for topic in topics.iter().take(KEY_SAMPLES) {
            for partition in index.partitions_named(topic).await? {
                let view = match partition.view().await {
                    Err(error) if error.is_transient() => return Err(error),
                    Err(_) => continue,
                    Ok(view) => view,
                };
                for entry in view.live().next().into_iter().chain(view.live().next_back()) {
                    match self.envelope(&partition.id, entry).await {
                        Ok(envelope) if envelope.key_name() == Some(name) => {
                            if envelope.open(&partition.id, &setup.keys).is_ok() {
                                return Ok(());
                            }
                            has_failed = true;
                        }
                        Err(error) if error.is_transient() => return Err(error),
                        _ => {}
                    }
                    samples += 1;
                    if samples >= KEY_SAMPLES {
                        break 'topics;
                    }
                }
            }
        }
        if has_failed { Err(wrong_key(name)) } else { Ok(()) }
    }

    /// Makes `cluster` the owner. With none, it lets the next other cluster claim the archive. Returns the former owner.
    pub async fn take_over(&self, cluster: Option<ClusterId>) -> Result<Option<ClusterId>> {
        let facts = self.facts().await?;
        let number = facts.next_claim();
        let at_ms = runtime::now_ms();
        let fact = match cluster {
            Some(cluster) => ArchiveFact::Owner { number, at_ms, cluster },
            None => ArchiveFact::Takeover { number, at_ms },
        };
        self.record_facts(&[fact]).await?;
        Ok(facts.owner().cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(id: &str) -> ClusterId {
        ClusterId::new(id).unwrap()
    }

    fn claim(number: u32, at_ms: i64, id: &str) -> ArchiveFact {
        ArchiveFact::Owner { number, at_ms, cluster: cluster(id) }
    }

    #[test]
    fn the_earliest_claim_with_the_highest_number_holds() {
        let facts = ArchiveFacts([claim(1, 1, "first"), claim(2, 9, "late"), claim(2, 5, "second")].into());
        assert_eq!(facts.owner(), Some(&cluster("second")));
    }

    #[test]
    fn a_takeover_admits_one_cluster_and_expires() {
        let admits_other = |facts: &[ArchiveFact]| {
            ArchiveFacts(facts.iter().cloned().collect()).check_cluster(Some(&cluster("other"))).is_ok()
        };
        let takeover =
            |age: Duration| ArchiveFact::Takeover { number: 2, at_ms: runtime::now_ms() - age.as_millis() as i64 };
        assert!(!admits_other(&[claim(1, 1, "first")]));
        assert!(admits_other(&[claim(1, 1, "first"), takeover(Duration::ZERO)]));
        assert!(!admits_other(&[claim(1, 1, "first"), takeover(TAKEOVER_LASTS)]));
        assert!(!admits_other(&[claim(1, 1, "first"), takeover(Duration::ZERO), claim(2, 2, "second")]));
    }
}
