//! Brings new partitions and topics to groups, whose clients look for them only every five minutes.

use bytes::Buf;
use coldlog_common::error::{Result, bail};
use kafka_protocol::messages::HeartbeatRequest;
use tokio::time::Instant;

use crate::{Endpoint, login::Permit, topics::FRESH};

const TOPICS_WATCHED: usize = 1000;

/// A subscription is a version, and then a list of topics.
fn subscribed(mut bytes: &[u8]) -> Option<Vec<&str>> {
    let _version = bytes.try_get_i16().ok()?;
    let count = bytes.try_get_u32().ok()?;
    let name = |_| {
        let length = bytes.try_get_u16().ok()?;
        str::from_utf8(bytes.split_off(..usize::from(length))?).ok()
    };
    (0..count).take(TOPICS_WATCHED).map(name).collect()
}

impl Endpoint {
    /// For each heartbeat. An error closes its connection, which was `opened` then.
    pub fn notice_growth(&self, permit: &Permit, request: &HeartbeatRequest, opened: Instant) -> Result<()> {
        let member = self.groups.with(&request.group_id, |group| {
            let member = group.members.get(request.member_id.as_str());
            Ok(member.map(|member| (member.profile.metadata(&group.protocol).cloned(), member.assignment.clone())))
        });
        let Ok(Some((subscription, assignment))) = member else { return Ok(()) };
        let names = subscription.as_deref().and_then(subscribed).unwrap_or_default();
        let grown = names.into_iter().filter_map(|name| self.topics.watch_shape(&permit.topic(name).ok()?)).max();
        // A member with no partitions sends no fetch to prod it by, but losing a connection has the same effect.
        // An assignment is a version, and then the number of its topics.
        let is_idle = assignment.get(2..6).is_none_or(|topics| topics == [0; 4]);
        let is_news = |changed: Instant| changed > opened && changed.elapsed() > FRESH;
        if is_idle && grown.max(self.topics.watch_names()).is_some_and(is_news) {
            bail!(Unavailable, "there is a new topic or partition, which it may be waiting for");
        }
        // By now the leader has been prodded.
        if let Some(grown) = grown.filter(|grown| grown.elapsed() > FRESH * 2) {
            let _it_may_be_over = self.groups.with(&request.group_id, |group| {
                group.note_new_partitions(grown, Instant::now());
                Ok(())
            });
        }
        Ok(())
    }
}
