//! Determines from the sidecars' heartbeats whether any broker may still have a topic.
//!
//! A topic that no broker has was not necessarily deleted, because a reformatted cluster knows none of its topics. The
//! answer is therefore used only to permit an operator's purge, and to point operators to such topics.

use coldlog_common::{
    error::{Result, bail},
    runtime,
};

use super::{BrokerTopics, Heartbeat, StatusObject};
use crate::index::{Archive, ArchiveFacts};

/// The topics that each broker has, according to its sidecar.
pub struct TopicHolders {
    sidecars: Vec<SidecarTopics>,
}

struct SidecarTopics {
    name: String,
    is_live: bool,
    topics: BrokerTopics,
}

impl TopicHolders {
    /// Reads all heartbeats. Fails if one cannot be read, because its broker could have any topic.
    pub async fn read(archive: &Archive) -> Result<Self> {
        let (heartbeats, facts) = tokio::try_join!(Heartbeat::read_all(archive), archive.admission.list_facts())?;
        Ok(Self::from_heartbeats(&heartbeats.into_values().collect::<Result<Vec<_>>>()?, &facts))
    }

    pub(super) fn from_heartbeats(heartbeats: &[Heartbeat], facts: &ArchiveFacts) -> Self {
        let now_ms = runtime::now_ms();
        let owner = facts.owner().map(ToString::to_string);
        let sidecars = heartbeats.iter().map(|heartbeat| SidecarTopics {
            name: heartbeat.name.clone(),
            is_live: heartbeat.is_live(now_ms),
            topics: heartbeat.broker_topics(),
        });
        // The stopped sidecars of a cluster that no longer owns the archive are ignored.
        let is_relevant = |SidecarTopics { is_live, topics, .. }: &SidecarTopics| {
            *is_live || owner.is_none() || topics.cluster.is_none() || topics.cluster == owner
        };
        Self { sidecars: sidecars.filter(is_relevant).collect() }
    }

    /// Returns true if any heartbeat lists the topic.
    pub fn any_has(&self, topic_id: &str) -> bool {
        self.sidecars.iter().any(|sidecar| sidecar.topics.ids.contains(topic_id))
    }

    /// Fails unless every sidecar can rule out that its broker has the topic, which was first archived at `since_ms`.
    pub fn check_no_broker_has(&self, topic_id: &str, since_ms: Option<i64>) -> Result<()> {
        let mut sidecars: Vec<_> = self.sidecars.iter().collect();
        // The strongest objection comes first, since only one is reported.
        sidecars.sort_by_key(|sidecar| (!sidecar.topics.ids.contains(topic_id), !sidecar.is_live));
        for SidecarTopics { name, is_live, topics } in sidecars {
            let advice = format!("Start that sidecar or, if its broker is gone, run `coldlog forget {name}`");
            let predates_topic = topics.complete_at_ms < since_ms;
            match (topics.ids.contains(topic_id), is_live, topics.complete_at_ms) {
                (true, true, _) => bail!(
                    Refused,
                    "the broker of sidecar {name} has this topic, and the archive may hold its only copy. Delete the \
                     topic in Kafka first"
                ),
                (true, false, _) => {
                    bail!(Refused, "the broker of sidecar {name} had this topic when last seen. {advice}")
                }
                (false, true, None) => bail!(
                    Refused,
                    "sidecar {name} cannot tell whether its broker has this topic. Give it a --log-dir that it can \
                     read, or upgrade its broker's plugin"
                ),
                (false, false, None) => {
                    bail!(
                        Refused,
                        "sidecar {name} never saw its broker's topics, so the broker may have this one. {advice}"
                    )
                }
                (false, true, Some(_)) if predates_topic => bail!(
                    Refused,
                    "sidecar {name} has not seen its broker's topics since this topic was first archived; try again"
                ),
                (false, false, Some(_)) if predates_topic => bail!(
                    Refused,
                    "sidecar {name} was last seen before this topic was first archived, so its broker may have the \
                     topic. {advice}"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns true if at least one sidecar is running, and every sidecar rules out that its broker has the topic.
    pub fn is_on_no_broker(&self, topic_id: &str, since_ms: Option<i64>) -> bool {
        self.sidecars.iter().any(|sidecar| sidecar.is_live)
            && self.sidecars.iter().all(|sidecar| sidecar.topics.complete_at_ms.is_some())
            && self.check_no_broker_has(topic_id, since_ms).is_ok()
    }
}
