//! Determines from the sidecars' heartbeats whether any broker may still have a topic.
//!
//! A topic that no broker has was not necessarily deleted: a cluster whose disks were reformatted has lost all of its
//! topics. The answer therefore never causes a delete. It only permits a purge that an operator asks for, and points
//! operators to such topics.

use coldlog_common::{
    error::{Result, bail},
    runtime,
};

use super::{BrokerTopics, Heartbeat, StatusObject, brokers_without_heartbeat};
use crate::index::{Archive, ArchiveFacts};

/// The topics that each broker has, according to its sidecar.
pub struct TopicHolders {
    sidecars: Vec<SidecarTopics>,
    brokers_without_heartbeat: Vec<i32>,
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
        // A sidecar is ignored if it is not live and its cluster no longer owns the archive.
        let is_relevant = |SidecarTopics { is_live, topics, .. }: &SidecarTopics| {
            *is_live || owner.is_none() || topics.cluster.is_none() || topics.cluster == owner
        };
        let brokers_without_heartbeat = brokers_without_heartbeat(heartbeats, facts.owner()).unwrap_or_default();
        Self { sidecars: sidecars.filter(is_relevant).collect(), brokers_without_heartbeat }
    }

    /// Returns true if any heartbeat lists the topic.
    pub fn any_has(&self, topic_id: &str) -> bool {
        self.sidecars.iter().any(|sidecar| sidecar.topics.ids.contains(topic_id))
    }

    /// Fails unless every sidecar can rule out that its broker has the topic. `since_ms` is the time at which the topic
    /// was first archived. A list of a broker's topics that is older than that rules nothing out.
    pub fn check_no_broker_has(&self, topic_id: &str, since_ms: Option<i64>) -> Result<()> {
        let mut sidecars: Vec<_> = self.sidecars.iter().collect();
        // Only the first objection is reported. Sidecars that list the topic therefore come first, and live ones before
        // the others.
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
        if let Some(id) = self.brokers_without_heartbeat.first() {
            bail!(
                Refused,
                "no sidecar is known to serve broker {id}, which may have this topic. Start its sidecar or, if the \
                 broker is gone, reassign its partitions"
            );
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
