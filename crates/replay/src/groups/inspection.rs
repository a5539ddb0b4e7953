//! What `kafka-consumer-groups` asks.

use std::collections::BTreeMap;

use kafka_protocol::{
    ResponseError,
    messages::{
        DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
        ListGroupsResponse,
        delete_groups_response::DeletableGroupResult,
        describe_groups_response::{DescribedGroup, DescribedGroupMember},
        list_groups_response::ListedGroup,
    },
};

use super::{
    group::{Group, Member, Phase},
    ledger::Change,
};
use crate::{Answer, Endpoint, code_of, login::Permit};

/// For a group that has offsets and no members.
const CONSUMER: &str = "consumer";

impl Endpoint {
    pub async fn describe_groups(&self, permit: &Permit, mut request: DescribeGroupsRequest) -> DescribeGroupsResponse {
        request.groups.sort();
        request.groups.dedup();
        let mut groups = Vec::new();
        for name in request.groups {
            let described = self.describe_group(permit, &name).await;
            let error_code = code_of(&described);
            groups.push(described.unwrap_or_default().with_error_code(error_code).with_group_id(name));
        }
        DescribeGroupsResponse::default().with_groups(groups)
    }

    async fn describe_group(&self, permit: &Permit, name: &str) -> Answer<DescribedGroup> {
        self.check_group(permit, name)?;
        if let Some(active) = self.groups.active.lock().get(name).and_then(describe) {
            return Ok(active);
        }
        Ok(match self.offsets_of(permit, name).await?.is_empty() {
            true => DescribedGroup::default().with_group_state("Dead".into()),
            false => DescribedGroup::default().with_group_state("Empty".into()).with_protocol_type(CONSUMER.into()),
        })
    }

    /// This node's. Clients ask each.
    pub async fn list_groups(&self, permit: &Permit) -> ListGroupsResponse {
        let stored = match self.groups.ledgers.names(|key| self.coordinates(key)).await {
            Ok(names) => names,
            Err(error) => return ListGroupsResponse::default().with_error_code(self.group_failure(&error).code()),
        };
        let mut all: BTreeMap<String, String> = stored.into_iter().map(|name| (name, CONSUMER.into())).collect();
        all.extend(
            self.groups.active.lock().iter().filter_map(|(name, group)| Some((name.clone(), protocol_type(group)?))),
        );
        let groups = all.into_iter().filter(|(name, _)| permit.includes_group(name)).map(|(name, protocol_type)| {
            ListedGroup::default().with_group_id(GroupId(name.into())).with_protocol_type(protocol_type.into())
        });
        ListGroupsResponse::default().with_groups(groups.collect())
    }

    pub async fn delete_groups(&self, permit: &Permit, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
        let mut results = Vec::new();
        for name in request.groups_names {
            let error_code = code_of(&self.delete_group(permit, &name).await);
            results.push(DeletableGroupResult::default().with_group_id(name).with_error_code(error_code));
        }
        DeleteGroupsResponse::default().with_results(results)
    }

    async fn delete_group(&self, permit: &Permit, name: &str) -> Answer<()> {
        let offsets = self.offsets_of(permit, name).await?;
        let deleted = match self.groups.active.lock().get(name) {
            Some(group) if !group.members.is_empty() => return Err(ResponseError::NonEmptyGroup),
            _ if offsets.is_empty() => return Err(ResponseError::GroupIdNotFound),
            // A client may not change the offsets of topics that it may not read.
            _ if offsets.keys().any(|topic| permit.topic(topic).is_err()) => {
                return Err(ResponseError::GroupAuthorizationFailed);
            }
            _ => self.groups.ledgers.change(name, Change::Delete),
        };
        deleted.await.map_err(|error| self.group_failure(&error))
    }
}

fn protocol_type(group: &Group) -> Option<String> {
    group.members.values().next().map(|member| member.profile.protocol_type.clone())
}

/// None if it has no members.
fn describe(group: &Group) -> Option<DescribedGroup> {
    let state = match group.phase {
        Phase::Joining { .. } => "PreparingRebalance",
        Phase::Syncing { .. } => "CompletingRebalance",
        Phase::Stable => "Stable",
    };
    let members = group.members.iter().map(|(id, Member { profile, assignment, .. })| {
        DescribedGroupMember::default()
            .with_member_id(id.clone().into())
            .with_group_instance_id(profile.instance_id.clone().map(Into::into))
            .with_client_id(profile.client.0.clone().into())
            .with_client_host(format!("/{}", profile.client.1).into())
            .with_member_metadata(profile.metadata(&group.protocol).cloned().unwrap_or_default())
            .with_member_assignment(assignment.clone())
    });
    Some(
        DescribedGroup::default()
            .with_group_state(state.into())
            .with_protocol_type(protocol_type(group)?.into())
            .with_protocol_data(group.protocol.clone().into())
            .with_members(members.collect()),
    )
}
