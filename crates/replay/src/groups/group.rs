//! One group's members and rebalances, with no I/O and no clock of its own.
//!
//! A rebalance waits for every member to join again, begins a generation, and then waits for the leader to hand out
//! the assignments. A member that waits for a reply cannot send heartbeats, so its session does not run meanwhile.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::{sync::oneshot, time::Instant};

use crate::Answer;

/// A new group waits this long after each newcomer, since consumers tend to start together.
const SETTLE: Duration = Duration::from_millis(500);
/// With what is kept of each beside its metadata.
const MEMBER_BYTES: usize = 1024;

pub type Pending<T> = oneshot::Receiver<Answer<T>>;

#[derive(Default)]
pub struct Group {
    pub members: BTreeMap<String, Member>,
    pub phase: Phase,
    pub protocol: String,
    generation: i32,
    generation_began: Option<Instant>,
    leader: String,
    /// Ids that were handed out, and until when each may join.
    invited: BTreeMap<String, Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    Joining {
        not_before: Instant,
        deadline: Instant,
    },
    Syncing {
        deadline: Instant,
    },
    #[default]
    Stable,
}

#[derive(Clone)]
pub struct Profile {
    pub instance_id: Option<String>,
    pub client: (String, IpAddr),
    pub protocol_type: String,
    /// The preferred first, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
}

pub struct Member {
    pub profile: Profile,
    pub assignment: Bytes,
    heard: Instant,
    joining: Option<oneshot::Sender<Answer<Joined>>>,
    syncing: Option<oneshot::Sender<Answer<Bytes>>>,
}

#[derive(Debug)]
pub struct Joined {
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    /// For the leader alone: each member's id, instance id and metadata.
    pub members: Vec<(String, Option<String>, Bytes)>,
}

/// Who a request says that it is from.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub member_id: &'a str,
    pub instance_id: Option<&'a str>,
    pub generation: i32,
}

impl Profile {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }

    pub fn bytes(&self) -> usize {
        let protocols = self.protocols.iter().map(|(name, metadata)| 64 + name.len() + metadata.len());
        let names = [&self.client.0, &self.protocol_type].into_iter().chain(&self.instance_id).map(String::len);
        MEMBER_BYTES + protocols.chain(names).sum::<usize>()
    }
}

impl Member {
    fn is_waiting(&self) -> bool {
        self.is_joining() || self.syncing.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn is_joining(&self) -> bool {
        self.joining.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn end_sync(&mut self, answer: Answer<Bytes>, now: Instant) {
        if self.syncing.take().is_some_and(|reply| reply.send(answer).is_ok()) {
            self.heard = now;
        }
    }
}

impl Group {
    pub fn is_over(&self) -> bool {
        self.members.is_empty() && self.invited.is_empty()
    }

    pub fn bytes(&self) -> usize {
        let members = self.members.values().map(|member| member.profile.bytes() + member.assignment.len());
        members.sum::<usize>() + self.invited.len() * MEMBER_BYTES
    }

    pub fn invite(&mut self, id: String, until: Instant) {
        self.invited.insert(id, until);
    }

    /// A known instance under a new id has restarted, and takes its old self's place.
    pub fn join(&mut self, id: &str, profile: Profile, now: Instant) -> Answer<Pending<Joined>> {
        let instance_id = profile.instance_id.as_deref();
        let replaced = match self.invited.remove(id) {
            Some(_) => self.holder_of(instance_id).map(str::to_owned),
            None => self.find(id, instance_id).map(|_| None)?,
        };
        let others = || self.members.iter().filter(|(other, _)| *other != id && Some(*other) != replaced.as_ref());
        let is_common = |name: &String| others().all(|(_, other)| other.profile.metadata(name).is_some());
        if others().any(|(_, other)| other.profile.protocol_type != profile.protocol_type)
            || !profile.protocols.iter().any(|(name, _)| is_common(name))
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if let Some(mut old) = replaced.and_then(|old| self.members.remove(&old)) {
            old.joining.take().map(|reply| reply.send(Err(ResponseError::FencedInstanceId)));
            old.end_sync(Err(ResponseError::FencedInstanceId), now);
        }
        let (reply, pending) = oneshot::channel();
        let member = Member { profile, assignment: Bytes::new(), heard: now, joining: Some(reply), syncing: None };
        self.members.insert(id.into(), member);
        self.rebalance(now);
        if let (Phase::Joining { not_before, .. }, 0) = (&mut self.phase, self.generation) {
            *not_before = now + SETTLE;
        }
        self.advance(now);
        Ok(pending)
    }

    pub fn sync(
        &mut self,
        claim: Claim,
        mut assignments: BTreeMap<String, Bytes>,
        now: Instant,
    ) -> Answer<Pending<Bytes>> {
        let phase = self.phase;
        let (reply, pending) = oneshot::channel();
        let member = self.hear(claim, now)?;
        member.syncing = Some(reply);
        match phase {
            Phase::Joining { .. } => member.end_sync(Err(ResponseError::RebalanceInProgress), now),
            Phase::Stable => member.end_sync(Ok(member.assignment.clone()), now),
            Phase::Syncing { .. } if claim.member_id != self.leader => {}
            Phase::Syncing { .. } => {
                self.phase = Phase::Stable;
                for (id, member) in &mut self.members {
                    member.assignment = assignments.remove(id).unwrap_or_default();
                    member.end_sync(Ok(member.assignment.clone()), now);
                }
            }
        }
        Ok(pending)
    }

    pub fn heartbeat(&mut self, claim: Claim, now: Instant) -> Answer<()> {
        self.hear(claim, now)?;
        if matches!(self.phase, Phase::Joining { .. }) { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// Members commit as a rebalance begins, before they give their partitions up.
    pub fn check_commit(&mut self, claim: Claim, now: Instant) -> Answer<()> {
        if claim.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.hear(claim, now)?;
        if matches!(self.phase, Phase::Syncing { .. }) { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// An operator names a static member by its instance id alone.
    pub fn leave(&mut self, id: &str, instance_id: Option<&str>, now: Instant) -> Answer<()> {
        let id = self.holder_of(instance_id).filter(|_| id.is_empty()).unwrap_or(id).to_owned();
        if self.invited.remove(&id).is_none() {
            self.find(&id, instance_id)?;
            self.members.remove(&id);
            self.rebalance(now);
            self.advance(now);
        }
        Ok(())
    }

    /// Does what has become due.
    pub fn advance(&mut self, now: Instant) {
        self.invited.retain(|_, until| now < *until);
        let phase = self.phase;
        let before = self.members.len();
        self.members.retain(|_, member| {
            let is_late =
                matches!(phase, Phase::Joining { deadline, .. } | Phase::Syncing { deadline } if now >= deadline);
            member.is_waiting() || !is_late && now < member.heard + member.profile.session_timeout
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

    /// Not every client rebalances by itself when it learns of new partitions.
    pub fn note_new_partitions(&mut self, since: Instant, now: Instant) {
        if self.generation_began < Some(since) {
            self.rebalance(now);
        }
    }

    fn rebalance(&mut self, now: Instant) {
        if !matches!(self.phase, Phase::Joining { .. }) {
            self.phase = Phase::Joining { not_before: now, deadline: now + self.rebalance_timeout() };
            self.members.values_mut().for_each(|member| member.end_sync(Err(ResponseError::RebalanceInProgress), now));
        }
    }

    fn begin_generation(&mut self, now: Instant) {
        let Some((first, _)) = self.members.first_key_value() else { return self.phase = Phase::Stable };
        if !self.members.contains_key(&self.leader) {
            self.leader = first.clone();
        }
        (self.generation, self.protocol) = (self.generation % i32::MAX + 1, self.elect_protocol());
        self.generation_began = Some(now);
        self.phase = Phase::Syncing { deadline: now + self.rebalance_timeout() };
        let describe = |(id, Member { profile, .. }): (&String, &Member)| {
            (id.clone(), profile.instance_id.clone(), profile.metadata(&self.protocol).cloned().unwrap_or_default())
        };
        let mut all: Vec<_> = self.members.iter().map(describe).collect();
        for (id, member) in &mut self.members {
            let members = if *id == self.leader { std::mem::take(&mut all) } else { Vec::new() };
            let protocol = self.protocol.clone();
            let leader = self.leader.clone();
            member.heard = now;
            member
                .joining
                .take()
                .map(|reply| reply.send(Ok(Joined { generation: self.generation, protocol, leader, members })));
        }
    }

    /// Each votes for its favourite among those that all have.
    fn elect_protocol(&self) -> String {
        let profiles = || self.members.values().map(|member| &member.profile);
        let first = profiles().take(1).flat_map(|profile| &profile.protocols).map(|(name, _)| name);
        let common = first.filter(|name| profiles().all(|profile| profile.metadata(name).is_some()));
        let mut votes: BTreeMap<&String, usize> = common.map(|name| (name, 0)).collect();
        for profile in profiles() {
            if let Some((name, _)) = profile.protocols.iter().find(|(name, _)| votes.contains_key(name)) {
                *votes.entry(name).or_default() += 1;
            }
        }
        votes.into_iter().max_by_key(|(_, votes)| *votes).map(|(name, _)| name.clone()).unwrap_or_default()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.profile.rebalance_timeout).max().unwrap_or_default()
    }

    fn holder_of(&self, instance_id: Option<&str>) -> Option<&str> {
        instance_id?;
        self.members
            .iter()
            .find(|(_, member)| member.profile.instance_id.as_deref() == instance_id)
            .map(|(id, _)| &**id)
    }

    fn find(&mut self, id: &str, instance_id: Option<&str>) -> Answer<&mut Member> {
        if self.holder_of(instance_id).is_some_and(|holder| holder != id) {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get_mut(id).ok_or(ResponseError::UnknownMemberId)
    }

    fn hear(&mut self, claim: Claim, now: Instant) -> Answer<&mut Member> {
        let generation = self.generation;
        let member = self.find(claim.member_id, claim.instance_id)?;
        if claim.generation != generation {
            return Err(ResponseError::IllegalGeneration);
        }
        member.heard = now;
        Ok(member)
    }
}

#[cfg(test)]
mod tests;
