//! The state machine of one consumer group. It does no I/O, and its callers pass in the time.
//!
//! A rebalance waits for every member to rejoin, begins a generation, and then waits for the leader to send the
//! assignments. A member that is waiting for a reply cannot send heartbeats, so its session does not expire meanwhile.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::{sync::oneshot, time::Instant};

use crate::error_code::KafkaResult;

/// How long a new group waits for more members after each one joins, since consumers tend to start together.
const INITIAL_REBALANCE_DELAY: Duration = Duration::from_millis(500);
/// An estimate of a member's memory, apart from its names, metadata and assignment.
const MEMBER_OVERHEAD_BYTES: usize = 1024;

/// The reply to a JoinGroup or SyncGroup request. The group sends it when the rebalance reaches the next phase.
pub type PendingReply<T> = oneshot::Receiver<KafkaResult<T>>;

#[derive(Default)]
pub struct Group {
    pub members: BTreeMap<String, Member>,
    pub phase: Phase,
    /// The name of the protocol that the current generation uses.
    pub protocol: String,
    generation: i32,
    generation_began: Option<Instant>,
    leader: String,
    /// The member ids that were issued but have not joined yet, each with its deadline.
    pending_members: BTreeMap<String, Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    /// The group waits for its members' JoinGroup requests. The next generation does not begin before `not_before`, and
    /// members that have not rejoined by `deadline` are removed.
    Joining { not_before: Instant, deadline: Instant },
    /// The group waits for the leader's SyncGroup request.
    Syncing { deadline: Instant },
    /// No rebalance is running.
    #[default]
    Stable,
}

/// The settings that a member sent in its JoinGroup request.
#[derive(Clone)]
pub struct MemberProfile {
    /// The `group.instance.id` of a static member.
    pub instance_id: Option<String>,
    pub client: ClientInfo,
    pub protocol_type: String,
    /// The supported protocols, in order of preference.
    pub protocols: Vec<Protocol>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
}

/// The client behind a member, as DescribeGroups shows it.
#[derive(Clone)]
pub struct ClientInfo {
    /// The `client.id` setting.
    pub id: String,
    pub address: IpAddr,
}

/// An assignment strategy that a member supports, such as `range`.
#[derive(Clone)]
pub struct Protocol {
    pub name: String,
    /// Opaque data for the leader. A consumer puts its subscription here.
    pub metadata: Bytes,
}

pub struct Member {
    pub profile: MemberProfile,
    pub assignment: Bytes,
    last_seen: Instant,
    join_reply: Option<oneshot::Sender<KafkaResult<JoinResult>>>,
    sync_reply: Option<oneshot::Sender<KafkaResult<Bytes>>>,
}

/// The reply to a JoinGroup request.
#[derive(Debug)]
pub struct JoinResult {
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    /// All members if the reply is for the leader, and none otherwise.
    pub members: Vec<JoinedMember>,
}

/// A member as the group's leader needs it to compute the assignments.
#[derive(Debug)]
pub struct JoinedMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub metadata: Bytes,
}

/// The member and generation that a request claims to come from.
#[derive(Clone, Copy)]
pub struct MemberIdentity<'a> {
    pub member_id: &'a str,
    pub instance_id: Option<&'a str>,
    pub generation: i32,
}

impl MemberProfile {
    /// Returns the member's metadata for a protocol, or `None` if it does not support that protocol.
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|supported| supported.name == protocol).map(|supported| &supported.metadata)
    }

    /// Estimates the member's memory.
    pub fn bytes(&self) -> usize {
        let protocols = self.protocols.iter().map(|Protocol { name, metadata }| 64 + name.len() + metadata.len());
        let names = [&self.client.id, &self.protocol_type].into_iter().chain(&self.instance_id).map(String::len);
        MEMBER_OVERHEAD_BYTES + protocols.chain(names).sum::<usize>()
    }
}

impl Member {
    fn is_waiting(&self) -> bool {
        self.is_joining() || self.sync_reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn is_joining(&self) -> bool {
        self.join_reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn complete_sync(&mut self, result: KafkaResult<Bytes>, now: Instant) {
        if self.sync_reply.take().is_some_and(|reply| reply.send(result).is_ok()) {
            self.last_seen = now;
        }
    }
}

impl Group {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.pending_members.is_empty()
    }

    /// Estimates the group's memory.
    pub fn bytes(&self) -> usize {
        let members = self.members.values().map(|member| member.profile.bytes() + member.assignment.len());
        members.sum::<usize>() + self.pending_members.len() * MEMBER_OVERHEAD_BYTES
    }

    /// Registers a newly issued member id, which may join until `deadline`.
    pub fn add_pending_member(&mut self, id: String, deadline: Instant) {
        self.pending_members.insert(id, deadline);
    }

    /// Adds or updates a member, and starts a rebalance.
    ///
    /// A static member that joins with a new member id has restarted. The new id replaces the old one, and requests
    /// with the old id are fenced.
    pub fn join(&mut self, id: &str, profile: MemberProfile, now: Instant) -> KafkaResult<PendingReply<JoinResult>> {
        let instance_id = profile.instance_id.as_deref();
        let replaced = match self.pending_members.remove(id) {
            Some(_) => self.static_member_id(instance_id).map(str::to_owned),
            None => self.find_member(id, instance_id).map(|_| None)?,
        };
        let others = || self.members.iter().filter(|(other, _)| *other != id && Some(*other) != replaced.as_ref());
        let is_common = |name: &String| others().all(|(_, other)| other.profile.metadata(name).is_some());
        if others().any(|(_, other)| other.profile.protocol_type != profile.protocol_type)
            || !profile.protocols.iter().any(|protocol| is_common(&protocol.name))
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if let Some(mut old) = replaced.and_then(|old| self.members.remove(&old)) {
            old.join_reply.take().map(|reply| reply.send(Err(ResponseError::FencedInstanceId)));
            old.complete_sync(Err(ResponseError::FencedInstanceId), now);
        }
        let (reply, pending) = oneshot::channel();
        let member =
            Member { profile, assignment: Bytes::new(), last_seen: now, join_reply: Some(reply), sync_reply: None };
        self.members.insert(id.into(), member);
        self.rebalance(now);
        if let (Phase::Joining { not_before, .. }, 0) = (&mut self.phase, self.generation) {
            *not_before = now + INITIAL_REBALANCE_DELAY;
        }
        self.advance(now);
        Ok(pending)
    }

    /// Asks for a member's assignment. If the member is the leader, its `assignments` end the rebalance.
    pub fn sync(
        &mut self,
        identity: MemberIdentity,
        mut assignments: BTreeMap<String, Bytes>,
        now: Instant,
    ) -> KafkaResult<PendingReply<Bytes>> {
        let phase = self.phase;
        let (reply, pending) = oneshot::channel();
        let member = self.renew_session(identity, now)?;
        member.sync_reply = Some(reply);
        match phase {
            Phase::Joining { .. } => member.complete_sync(Err(ResponseError::RebalanceInProgress), now),
            Phase::Stable => member.complete_sync(Ok(member.assignment.clone()), now),
            Phase::Syncing { .. } if identity.member_id != self.leader => {}
            Phase::Syncing { .. } => {
                self.phase = Phase::Stable;
                for (id, member) in &mut self.members {
                    member.assignment = assignments.remove(id).unwrap_or_default();
                    member.complete_sync(Ok(member.assignment.clone()), now);
                }
            }
        }
        Ok(pending)
    }

    pub fn heartbeat(&mut self, identity: MemberIdentity, now: Instant) -> KafkaResult<()> {
        self.renew_session(identity, now)?;
        if matches!(self.phase, Phase::Joining { .. }) { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// Checks that a member may commit offsets.
    ///
    /// A commit is allowed in the `Joining` phase, since members commit before they give up their partitions. It is
    /// refused in the `Syncing` phase. A consumer that is not a member may commit only to a group with no members.
    pub fn check_commit(&mut self, identity: MemberIdentity, now: Instant) -> KafkaResult<()> {
        if identity.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.renew_session(identity, now)?;
        if matches!(self.phase, Phase::Syncing { .. }) { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// Removes a member. An operator's tool names a static member by its instance id alone, with an empty `id`.
    pub fn leave(&mut self, id: &str, instance_id: Option<&str>, now: Instant) -> KafkaResult<()> {
        let id = self.static_member_id(instance_id).filter(|_| id.is_empty()).unwrap_or(id).to_owned();
        if self.pending_members.remove(&id).is_none() {
            self.find_member(&id, instance_id)?;
            self.members.remove(&id);
            self.rebalance(now);
            self.advance(now);
        }
        Ok(())
    }

    /// Removes the members that have timed out, and begins the next generation if all members have joined.
    pub fn advance(&mut self, now: Instant) {
        self.pending_members.retain(|_, deadline| now < *deadline);
        let phase = self.phase;
        let before = self.members.len();
        self.members.retain(|_, member| {
            let is_late =
                matches!(phase, Phase::Joining { deadline, .. } | Phase::Syncing { deadline } if now >= deadline);
            member.is_waiting() || !is_late && now < member.last_seen + member.profile.session_timeout
        });
        if self.members.len() < before {
            self.rebalance(now);
        }
        if let Phase::Joining { not_before, deadline } = self.phase
            && now >= not_before.min(deadline)
            && self.members.values().all(Member::is_joining)
        {
            self.begin_generation(now);
        }
    }

    /// Starts a rebalance if the generation began before a topic changed. Not every client starts one by itself when a
    /// topic gets new partitions.
    pub fn rebalance_if_older_than(&mut self, changed_at: Instant, now: Instant) {
        if self.generation_began < Some(changed_at) {
            self.rebalance(now);
        }
    }

    fn rebalance(&mut self, now: Instant) {
        if !matches!(self.phase, Phase::Joining { .. }) {
            self.phase = Phase::Joining { not_before: now, deadline: now + self.rebalance_timeout() };
            self.members
                .values_mut()
                .for_each(|member| member.complete_sync(Err(ResponseError::RebalanceInProgress), now));
        }
    }

    fn begin_generation(&mut self, now: Instant) {
        let Some((first, _)) = self.members.first_key_value() else { return self.phase = Phase::Stable };
        if !self.members.contains_key(&self.leader) {
            self.leader = first.clone();
        }
        self.generation = self.generation % i32::MAX + 1;
        self.protocol = self.elect_protocol();
        self.generation_began = Some(now);
        self.phase = Phase::Syncing { deadline: now + self.rebalance_timeout() };
        let describe = |(id, Member { profile, .. }): (&String, &Member)| JoinedMember {
            id: id.clone(),
            instance_id: profile.instance_id.clone(),
            metadata: profile.metadata(&self.protocol).cloned().unwrap_or_default(),
        };
        let mut all: Vec<_> = self.members.iter().map(describe).collect();
        for (id, member) in &mut self.members {
            let members = if *id == self.leader { std::mem::take(&mut all) } else { Vec::new() };
            let protocol = self.protocol.clone();
            let leader = self.leader.clone();
            member.last_seen = now;
            member
                .join_reply
                .take()
                .map(|reply| reply.send(Ok(JoinResult { generation: self.generation, protocol, leader, members })));
        }
    }

    /// Picks the protocol with the most votes. Each member votes for its first choice among those that all members
    /// support.
    fn elect_protocol(&self) -> String {
        let profiles = || self.members.values().map(|member| &member.profile);
        let first = profiles().take(1).flat_map(|profile| &profile.protocols).map(|protocol| &protocol.name);
        let common = first.filter(|name| profiles().all(|profile| profile.metadata(name).is_some()));
        let mut votes: BTreeMap<&String, usize> = common.map(|name| (name, 0)).collect();
        for profile in profiles() {
            if let Some(Protocol { name, .. }) =
                profile.protocols.iter().find(|protocol| votes.contains_key(&protocol.name))
            {
                *votes.entry(name).or_default() += 1;
            }
        }
        votes.into_iter().max_by_key(|(_, votes)| *votes).map(|(name, _)| name.clone()).unwrap_or_default()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.profile.rebalance_timeout).max().unwrap_or_default()
    }

    /// Returns the member id that currently has this instance id.
    fn static_member_id(&self, instance_id: Option<&str>) -> Option<&str> {
        instance_id?;
        self.members
            .iter()
            .find(|(_, member)| member.profile.instance_id.as_deref() == instance_id)
            .map(|(id, _)| &**id)
    }

    fn find_member(&mut self, id: &str, instance_id: Option<&str>) -> KafkaResult<&mut Member> {
        if self.static_member_id(instance_id).is_some_and(|current_id| current_id != id) {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get_mut(id).ok_or(ResponseError::UnknownMemberId)
    }

    /// Checks a request's member id and generation, and restarts that member's session timeout.
    fn renew_session(&mut self, identity: MemberIdentity, now: Instant) -> KafkaResult<&mut Member> {
        let generation = self.generation;
        let member = self.find_member(identity.member_id, identity.instance_id)?;
        if identity.generation != generation {
            return Err(ResponseError::IllegalGeneration);
        }
        member.last_seen = now;
        Ok(member)
    }
}

#[cfg(test)]
mod tests;
