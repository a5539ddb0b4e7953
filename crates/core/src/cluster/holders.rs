//! Tells from the sidecars' heartbeats whether a broker may still have a topic.
//!
//! That no broker has a topic never proves a deletion: a cluster that is formatted again knows none of its topics. So
//! the answer only permits an operator's purge, and names topics for the operator to look at.

use coldlog_common::{
    error::{Result, bail},
    runtime,
};

use super::heartbeat::{Heartbeat, HeldTopics};
use crate::index::{Archive, ArchiveFacts};

pub struct Holders {
    /// The name of each sidecar that counts, whether it is live, and what its broker has.
    sidecars: Vec<(String, bool, HeldTopics)>,
}

impl Holders {
    /// Fails if a heartbeat cannot be read, since its broker could have any topic.
    pub async fn read(archive: &Archive) -> Result<Self> {
        let (beats, facts) = tokio::try_join!(Heartbeat::read_all(archive), archive.facts())?;
        Ok(Self::of(&beats.into_values().collect::<Result<Vec<_>>>()?, &facts))
    }

    pub fn of(beats: &[Heartbeat], facts: &ArchiveFacts) -> Self {
        let now_ms = runtime::now_ms();
        let owner = facts.owner().map(ToString::to_string);
        let sidecars = beats.iter().map(|beat| (beat.name.clone(), beat.is_live(now_ms), beat.held_topics()));
        // The stopped sidecars of a cluster that was replaced have no say.
        let counts = |(_, is_live, held): &(String, bool, HeldTopics)| {
            *is_live || owner.is_none() || held.cluster.is_none() || held.cluster == owner
        };
        Self { sidecars: sidecars.filter(counts).collect() }
    }

    /// True if some heartbeat lists the topic.
    pub fn has(&self, topic_id: &str) -> bool {
        self.sidecars.iter().any(|(.., held)| held.ids.contains(topic_id))
    }

    /// Fails unless every sidecar rules out that its broker has the topic, which was first archived at `since_ms`.
    pub fn check_unheld(&self, topic_id: &str, since_ms: Option<i64>) -> Result<()> {
        let mut sidecars: Vec<_> = self.sidecars.iter().collect();
        sidecars.sort_by_key(|(_, is_live, held)| (!held.ids.contains(topic_id), !is_live));
        for (name, is_live, held) in sidecars {
            let if_retired = format!("Start that sidecar or, if its broker is gone, run `coldlog forget {name}`");
            let is_older = held.complete_at_ms < since_ms;
            match (held.ids.contains(topic_id), is_live, held.complete_at_ms) {
                (true, true, _) => bail!(
                    Refused,
                    "the broker of sidecar {name} has this topic, and the archive may hold its only copy. Delete the \
                     topic in Kafka first"
                ),
                (true, false, _) => {
                    bail!(Refused, "the broker of sidecar {name} had this topic when last seen. {if_retired}")
                }
                (false, true, None) => bail!(
                    Refused,
                    "sidecar {name} cannot tell whether its broker has this topic. Give it a --log-dir that it can \
                     read, or upgrade its broker's plugin"
                ),
                (false, false, None) => {
                    bail!(
                        Refused,
                        "sidecar {name} never saw its broker's topics, so it may have this one. {if_retired}"
                    )
                }
                (false, true, Some(_)) if is_older => {
                    bail!(Refused, "sidecar {name} has not seen its broker's topics since this one began; try again")
                }
                (false, false, Some(_)) if is_older => {
                    bail!(
                        Refused,
                        "sidecar {name} was last seen before this topic began, so its broker may have it. {if_retired}"
                    )
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// True if sidecars are running, and every one rules out that its broker has the topic.
    pub fn is_on_no_broker(&self, topic_id: &str, since_ms: Option<i64>) -> bool {
        self.sidecars.iter().any(|(_, is_live, _)| *is_live)
            && self.sidecars.iter().all(|(.., held)| held.complete_at_ms.is_some())
            && self.check_unheld(topic_id, since_ms).is_ok()
    }
}
