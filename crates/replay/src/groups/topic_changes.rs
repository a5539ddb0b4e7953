//! Makes consumer groups notice new partitions and topics, which their clients check for only every five minutes.

use bytes::Buf;
use coldlog_common::error::{Result, bail};
use kafka_protocol::messages::HeartbeatRequest;
use tokio::time::Instant;

use super::Coordinator;
use crate::{permissions::Permissions, topic_cache::METADATA_MAX_AGE};

/// The maximum number of a member's subscribed topics that are polled for changes.
const MAX_POLLED_TOPICS: usize = 1000;

impl Coordinator {
    /// Polls the topics that a heartbeat's sender subscribes to, and starts a rebalance if one of them has changed.
    ///
    /// Returns an error to close the connection if that is the only way to make the member refresh its metadata.
    pub fn propagate_topic_changes(
        &self,
        permissions: &Permissions,
        request: &HeartbeatRequest,
        connected_at: Instant,
    ) -> Result<()> {
        let member = self.with_group(&request.group_id, |group| {
            let member = group.members.get(request.member_id.as_str());
            Ok(member.map(|member| (member.profile.metadata(&group.protocol).cloned(), member.assignment.clone())))
        });
        let Ok(Some((subscription, assignment))) = member else { return Ok(()) };
        let topics = &self.archive.topics;
        let names = subscription.as_deref().and_then(subscribed_topics).unwrap_or_default();
        let changed_at =
            names.into_iter().filter_map(|name| topics.poll_topic(&permissions.check_topic(name).ok()?)).max();
        // A fetch reply normally forces the metadata refresh, but a member with no partitions sends no fetches. Closing
        // its connection also makes it refresh.
        let is_unseen = |changed: Instant| changed > connected_at && changed.elapsed() > METADATA_MAX_AGE;
        if is_empty_assignment(&assignment) && changed_at.max(topics.poll_names()).is_some_and(is_unseen) {
            bail!(Unavailable, "disconnecting an idle group member so that it discovers a new topic or partition");
        }
        // The delay gives the group's leader time to refresh its metadata first.
        if let Some(changed_at) = changed_at.filter(|changed| changed.elapsed() > METADATA_MAX_AGE * 2)
            && let Some(group) = self.active.lock().get_mut(request.group_id.as_str())
        {
            group.rebalance_if_older_than(changed_at, Instant::now());
        }
        Ok(())
    }
}

/// Parses the start of a consumer's subscription, which is a version followed by an array of topic names.
fn subscribed_topics(mut bytes: &[u8]) -> Option<Vec<&str>> {
    let _version = bytes.try_get_i16().ok()?;
    let count = bytes.try_get_u32().ok()?;
    let name = |_| {
        let length = bytes.try_get_u16().ok()?;
        str::from_utf8(bytes.split_off(..usize::from(length))?).ok()
    };
    (0..count).take(MAX_POLLED_TOPICS).map(name).collect()
}

/// Returns true if a consumer's assignment has no topics. An assignment begins with a version and the number of topics.
fn is_empty_assignment(assignment: &[u8]) -> bool {
    assignment.get(2..6).is_none_or(|topic_count| topic_count == [0; 4])
}
