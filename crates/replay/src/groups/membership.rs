//! The requests by which a consumer joins a group, stays in it and leaves.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use bytes::Bytes;
use kafka_protocol::{
    ResponseError,
    messages::{
        HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
        LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse, join_group_response::JoinGroupResponseMember,
        leave_group_response::MemberResponse,
    },
};
use tokio::time::Instant;

use super::group::{Claim, Group, Joined, Pending, Profile};
use crate::{Answer, Endpoint, code_of, login::Permit, metrics::Refusal};

/// Of all groups' members together.
const MAX_BYTES: usize = 32 << 20;
const MAX_PROTOCOLS: usize = 32;
const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 1_000..=1_800_000;
/// From this version on a newcomer is first given its id, so that one which keeps timing out leaves no ghosts.
const INVITATIONS_SINCE: i16 = 4;
const BATCHED_LEAVES_SINCE: i16 = 3;

/// A member that was dropped while it waited starts again.
async fn outcome<T>(pending: Answer<Pending<T>>) -> Answer<T> {
    pending?.await.unwrap_or(Err(ResponseError::RebalanceInProgress))
}

impl Endpoint {
    pub async fn join_group(
        &self,
        permit: &Permit,
        request: JoinGroupRequest,
        client: (String, IpAddr),
        version: i16,
    ) -> JoinGroupResponse {
        let member_id = match &*request.member_id {
            "" => format!("{}-{:032x}", &client.0[..client.0.floor_char_boundary(200)], rand::random::<u128>()),
            known => known.to_owned(),
        };
        let pending = self.join(permit, request, &member_id, client, version);
        let joined = outcome(pending).await;
        let response = JoinGroupResponse::default().with_error_code(code_of(&joined)).with_generation_id(-1);
        match joined {
            Ok(Joined { generation, protocol, leader, members }) => {
                let members = members.into_iter().map(|(id, instance_id, metadata)| {
                    let member = JoinGroupResponseMember::default().with_member_id(id.into()).with_metadata(metadata);
                    member.with_group_instance_id(instance_id.map(Into::into))
                });
                response
                    .with_generation_id(generation)
                    .with_protocol_name(Some(protocol.into()))
                    .with_leader(leader.into())
                    .with_member_id(member_id.into())
                    .with_members(members.collect())
            }
            Err(ResponseError::MemberIdRequired) => response.with_member_id(member_id.into()),
            Err(_) => response,
        }
    }

    fn join(
        &self,
        permit: &Permit,
        request: JoinGroupRequest,
        member_id: &str,
        client: (String, IpAddr),
        version: i16,
    ) -> Answer<Pending<Joined>> {
        self.check_group(permit, &request.group_id)?;
        if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
            return Err(ResponseError::InvalidSessionTimeout);
        }
        if request.protocols.len() > MAX_PROTOCOLS {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let time = |ms: i32| Duration::from_millis(if ms > 0 { ms } else { request.session_timeout_ms } as u64);
        let profile = Profile {
            instance_id: request.group_instance_id.as_deref().map(Into::into),
            client,
            protocol_type: request.protocol_type.to_string(),
            // Copied, or each would keep its whole frame in memory.
            protocols: request
                .protocols
                .iter()
                .map(|it| (it.name.to_string(), Bytes::copy_from_slice(&it.metadata)))
                .collect(),
            session_timeout: time(request.session_timeout_ms),
            rebalance_timeout: time(request.rebalance_timeout_ms),
        };
        self.check_room(profile.bytes())?;
        let (mut groups, now) = (self.groups.active.lock(), Instant::now());
        let group = groups.entry(request.group_id.to_string()).or_default();
        if request.member_id.is_empty() {
            group.invite(member_id.into(), now + profile.session_timeout);
            if version >= INVITATIONS_SINCE && profile.instance_id.is_none() {
                return Err(ResponseError::MemberIdRequired);
            }
        }
        group.join(member_id, profile, now)
    }

    fn check_room(&self, bytes: usize) -> Answer<()> {
        if self.groups.active.lock().values().map(Group::bytes).sum::<usize>() + bytes <= MAX_BYTES {
            return Ok(());
        }
        self.metrics.refuse(Refusal::Limit, format_args!("groups' members take {} MiB; add nodes", MAX_BYTES >> 20));
        Err(ResponseError::GroupMaxSizeReached)
    }

    pub async fn sync_group(&self, permit: &Permit, request: SyncGroupRequest) -> SyncGroupResponse {
        let pending = self.sync(permit, request);
        let assignment = outcome(pending).await;
        SyncGroupResponse::default()
            .with_error_code(code_of(&assignment))
            .with_assignment(assignment.unwrap_or_default())
    }

    fn sync(&self, permit: &Permit, request: SyncGroupRequest) -> Answer<Pending<Bytes>> {
        self.check_group(permit, &request.group_id)?;
        self.check_room(request.assignments.iter().map(|share| share.assignment.len()).sum())?;
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id;
        let claim = Claim { member_id: &request.member_id, instance_id, generation };
        let shares =
            request.assignments.iter().map(|it| (it.member_id.to_string(), Bytes::copy_from_slice(&it.assignment)));
        self.groups.with(&request.group_id, |group| group.sync(claim, shares.collect(), Instant::now()))
    }

    pub fn heartbeat(&self, permit: &Permit, request: HeartbeatRequest) -> HeartbeatResponse {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id;
        let claim = Claim { member_id: &request.member_id, instance_id, generation };
        let beat = || self.groups.with(&request.group_id, |group| group.heartbeat(claim, Instant::now()));
        HeartbeatResponse::default()
            .with_error_code(code_of(&self.check_group(permit, &request.group_id).and_then(|()| beat())))
    }

    pub fn leave_group(&self, permit: &Permit, request: LeaveGroupRequest, version: i16) -> LeaveGroupResponse {
        let leave = |id: &str, instance_id: Option<&str>| {
            code_of(&self.groups.with(&request.group_id, |group| group.leave(id, instance_id, Instant::now())))
        };
        let members = request.members.iter().map(|member| {
            MemberResponse::default()
                .with_error_code(leave(&member.member_id, member.group_instance_id.as_deref()))
                .with_member_id(member.member_id.clone())
                .with_group_instance_id(member.group_instance_id.clone())
        });
        match self.check_group(permit, &request.group_id) {
            Err(error) => LeaveGroupResponse::default().with_error_code(error.code()),
            Ok(()) if version >= BATCHED_LEAVES_SINCE => LeaveGroupResponse::default().with_members(members.collect()),
            Ok(()) => LeaveGroupResponse::default().with_error_code(leave(&request.member_id, None)),
        }
    }
}
