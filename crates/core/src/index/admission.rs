//! Decides whether a process may write to the archive, based on the facts that are recorded about the whole archive.
//!
//! # Contract
//!
//! - A writer must belong to the cluster that owns the archive, have topic rules if the archive requires them, and have
//!   the same bytes for each key as earlier writers.
//! - The first writer records each fact that the archive lacks. It then lists the facts and checks again, so that it
//!   notices a concurrent claim by another cluster.
//! - Facts are never deleted. The ownership claim with the highest number wins. If several claims have that number, the
//!   earliest of them wins.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::ClusterId,
    segment::{ArchiveFact, Keyring, layout},
};
use coldlog_store::Filter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ArchiveSetup, LiveSetup, Stores};

/// How long a listing of the facts is reused. A takeover stops the former owner's writes within this time.
const FACTS_TTL: Duration = Duration::from_secs(5);
/// How long after `init --take-over` another cluster may claim the archive. The permission expires so that, if it goes
/// unused, it cannot later admit a cluster by mistake.
pub const TAKEOVER_WINDOW: Duration = Duration::from_secs(24 * 3600);

/// The facts about the whole archive: its owner, whether it requires topic rules, and the fingerprints of its keys.
#[derive(Debug, Default)]
pub struct ArchiveFacts(BTreeSet<ArchiveFact>);

/// A cluster's claim to own the archive.
struct Claim<'a> {
    /// The first owner's claim has the number 1, and each takeover adds 1.
    number: u32,
    at_ms: i64,
    cluster: &'a ClusterId,
}

impl ArchiveFacts {
    /// Returns the cluster that owns the archive, if any cluster has claimed it.
    pub fn owner(&self) -> Option<&ClusterId> {
        self.winning_claim().map(|claim| claim.cluster)
    }

    /// Returns the time at which the owner took the archive over from another cluster, if it did.
    pub fn taken_over_ms(&self) -> Option<i64> {
        self.winning_claim().filter(|claim| claim.number > 1).map(|claim| claim.at_ms)
    }

    fn winning_claim(&self) -> Option<Claim<'_>> {
        let claims = self.0.iter().filter_map(|fact| match fact {
            ArchiveFact::Owner { number, at_ms, cluster } => Some(Claim { number: *number, at_ms: *at_ms, cluster }),
            _ => None,
        });
        claims.max_by_key(|claim| (claim.number, Reverse(claim.at_ms), claim.cluster))
    }

    fn next_claim_number(&self) -> u32 {
        self.winning_claim().map_or(1, |claim| claim.number.saturating_add(1))
    }

    /// Returns true if a takeover was allowed within the last [`TAKEOVER_WINDOW`], and no cluster has used it yet.
    fn allows_takeover(&self) -> bool {
        let is_open = |at_ms: i64| runtime::now_ms().saturating_sub(at_ms) < TAKEOVER_WINDOW.as_millis() as i64;
        let next = self.next_claim_number();
        self.0
            .iter()
            .any(|fact| matches!(*fact, ArchiveFact::Takeover { number, at_ms } if number == next && is_open(at_ms)))
    }

    /// Returns true if data was ever encrypted under a key that is not among these.
    pub fn has_key_besides(&self, keys: &Keyring) -> bool {
        let is_configured = |recorded: &String| keys.0.values().any(|key| key.fingerprint() == *recorded);
        self.0.iter().any(|fact| matches!(fact, ArchiveFact::Key { fingerprint, .. } if !is_configured(fingerprint)))
    }

    fn fingerprints(&self, key_name: &str) -> Vec<&str> {
        let wanted = ArchiveFact::key_name_digest(key_name);
        let fingerprints = self.0.iter().filter_map(|fact| match fact {
            ArchiveFact::Key { name_digest, fingerprint } if *name_digest == wanted => Some(fingerprint.as_str()),
            _ => None,
        });
        fingerprints.collect()
    }

    /// Fails if the writer must be refused, and otherwise returns the facts that it has to record before it writes.
    pub fn check(&self, setup: &ArchiveSetup, cluster: Option<&ClusterId>) -> Result<Vec<ArchiveFact>> {
        let mut missing = Vec::from_iter(self.check_cluster(cluster)?);
        missing.extend(self.check_policy(setup)?);
        missing.extend(self.check_keys(setup)?);
        Ok(missing)
    }

    /// Fails if another cluster owns the archive, and otherwise returns the claim that this cluster has yet to record.
    pub fn check_cluster(&self, cluster: Option<&ClusterId>) -> Result<Option<ArchiveFact>> {
        let Some(cluster) = cluster.filter(|cluster| self.owner() != Some(cluster)) else { return Ok(None) };
        if let Some(owner) = self.owner().filter(|_| !self.allows_takeover()) {
            let is_claim_by_cluster =
                |fact: &ArchiveFact| matches!(fact, ArchiveFact::Owner { cluster: id, .. } if id == cluster);
            if self.taken_over_ms().is_some() && self.0.iter().any(is_claim_by_cluster) {
                bail!(
                    Refused,
                    "Kafka cluster {owner} has taken the archive over from cluster {cluster}, which may no longer \
                     write to it. Tier the remaining data of {cluster} into another archive, and restore it from \
                     there. Running `coldlog init --take-over` would stop the uploads of {owner}"
                );
            }
            bail!(
                Refused,
                "the archive belongs to Kafka cluster {owner}, so cluster {cluster} may not write to it. Use a \
                 separate archive for this cluster or, if it replaces the owner, run `coldlog restore-cluster` or \
                 `coldlog init --take-over`"
            );
        }
        Ok(Some(ArchiveFact::Owner {
            number: self.next_claim_number(),
            at_ms: runtime::now_ms(),
            cluster: cluster.clone(),
        }))
    }

    /// Fails if the archive requires topic rules and none are loaded. Returns the fact that makes them required, if a
    /// loaded rule protects data and that fact is not recorded yet.
    fn check_policy(&self, setup: &ArchiveSetup) -> Result<Option<ArchiveFact>> {
        let rules = &setup.policies.rules;
        let is_required = self.0.contains(&ArchiveFact::PolicyRequired);
        if is_required && rules.is_empty() {
            bail!(
                Refused,
                "no topic rules are loaded, but the archive was written with rules that set encryption_key, store or \
                 keep_deleted. Pass --config with the archive's configuration file instead of --store. If no topic \
                 needs a rule any more, keep one [[topics]] rule with only match = \"*\""
            );
        }
        Ok((!is_required && rules.iter().any(|rule| rule.policy.protects_data()))
            .then_some(ArchiveFact::PolicyRequired))
    }

    /// Fails if a key has changed, unless the old key is still configured under another name. Returns a fact with the
    /// new fingerprint of each key that has changed in that way.
    fn check_keys(&self, setup: &ArchiveSetup) -> Result<Vec<ArchiveFact>> {
        let configured: Vec<String> = setup.keys.0.values().map(|key| key.fingerprint()).collect();
        let mut missing = Vec::new();
        for (name, fingerprint) in setup.keys.0.keys().zip(&configured) {
            let recorded = self.fingerprints(name);
            if recorded.is_empty() || recorded.contains(&fingerprint.as_str()) {
                continue;
            }
            // A key name may get new bytes as long as the old bytes stay configured under another name.
            if !recorded.iter().all(|recorded| configured.iter().any(|configured| configured == recorded)) {
                return Err(wrong_key(name));
            }
            missing.push(key_fact(name, fingerprint.clone()));
        }
        Ok(missing)
    }
}

fn key_fact(name: &str, fingerprint: String) -> ArchiveFact {
    ArchiveFact::Key { name_digest: ArchiveFact::key_name_digest(name), fingerprint }
}

pub(super) fn wrong_key(name: &str) -> Error {
    Error::new(
        Kind::Refused,
        format!(
            "key `{name}` differs from the key of that name that encrypted the archive's segments. Restore \
             the original bytes, and use a new name for a new key"
        ),
    )
}

/// Checks writers against the archive's facts, and records the facts that are missing.
pub struct WriterAdmission {
    setup: Arc<LiveSetup>,
    stores: Arc<Stores>,
    last_listing: Mutex<Option<FactsListing>>,
}

/// The result of a listing of the facts, and the time at which it began.
#[derive(Clone)]
struct FactsListing {
    began: Instant,
    facts: Arc<ArchiveFacts>,
}

impl WriterAdmission {
    pub(super) fn new(setup: Arc<LiveSetup>, stores: Arc<Stores>) -> Self {
        Self { setup, stores, last_listing: Mutex::default() }
    }

    /// Lists the facts about the whole archive, and caches them.
    pub async fn list_facts(&self) -> Result<Arc<ArchiveFacts>> {
        let began = Instant::now();
        let names =
            self.stores.list(layout::FACTS, Filter::All).await.context("cannot list the archive's owner and keys")?;
        let mut listed = self.last_listing.lock();
        // Facts are never deleted, so keep those from a newer listing that finished before this one.
        let known = listed.iter().flat_map(|listing| listing.facts.0.iter().cloned());
        let facts =
            Arc::new(ArchiveFacts(names.iter().filter_map(|name| ArchiveFact::parse(name)).chain(known).collect()));
        *listed = Some(FactsListing { began, facts: facts.clone() });
        Ok(facts)
    }

    /// Returns the facts from the last listing. A process that only reads has none.
    pub fn cached_facts(&self) -> Option<Arc<ArchiveFacts>> {
        self.last_listing.lock().as_ref().map(|listing| listing.facts.clone())
    }

    async fn recent_facts(&self) -> Result<Arc<ArchiveFacts>> {
        let recent = self.last_listing.lock().clone().filter(|listing| listing.began.elapsed() < FACTS_TTL);
        match recent {
            Some(listing) => Ok(listing.facts),
            None => self.list_facts().await,
        }
    }

    async fn record_facts(&self, facts: &[ArchiveFact]) -> Result<Arc<ArchiveFacts>> {
        self.stores.check_marker().await?;
        for fact in facts {
            self.stores.default_store().put(&format!("{}{fact}", layout::FACTS), Bytes::new()).await?;
        }
        self.list_facts().await
    }

    /// Checks that this process may add or delete records. `cluster` is the writer's cluster, if that is known.
    pub async fn admit_writer(&self, cluster: Option<&ClusterId>) -> Result<()> {
        let setup = self.setup.current();
        if self.recent_facts().await?.check(&setup, cluster).is_ok_and(|missing| missing.is_empty()) {
            return Ok(());
        }
        let missing = self.list_facts().await?.check(&setup, cluster)?;
        if !missing.is_empty() {
            // Check again, because another cluster may have made its claim at the same time.
            self.record_facts(&missing).await?.check(&setup, cluster)?;
        }
        Ok(())
    }

    /// Checks the named key against its recorded fingerprint. If the name has no fingerprint yet, this first awaits
    /// `check_segments`, and records the fingerprint if that check succeeds.
    pub(super) async fn admit_key(
        &self,
        setup: &ArchiveSetup,
        name: &str,
        check_segments: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let Some(key) = setup.keys.0.get(name) else { bail!(Refused, "key `{name}` is not configured") };
        let mut facts = self.recent_facts().await?;
        if facts.fingerprints(name).is_empty() {
            check_segments.await?;
            facts = self.record_facts(&[key_fact(name, key.fingerprint())]).await?;
        }
        facts.check_keys(setup).map(drop)
    }

    /// Makes `cluster` the owner, and returns the former owner. If `cluster` is `None`, the first different cluster to
    /// write within [`TAKEOVER_WINDOW`] becomes the owner.
    pub async fn take_over(&self, cluster: Option<ClusterId>) -> Result<Option<ClusterId>> {
        let facts = self.list_facts().await?;
        let number = facts.next_claim_number();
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
    fn the_earliest_claim_with_the_highest_number_wins() {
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
        assert!(!admits_other(&[claim(1, 1, "first"), takeover(TAKEOVER_WINDOW)]));
        assert!(!admits_other(&[claim(1, 1, "first"), takeover(Duration::ZERO), claim(2, 2, "second")]));
    }
}
