//! Handles DescribeGroups, ListGroups and DeleteGroups requests, which tools such as `kafka-consumer-groups` send.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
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
    Coordinator,
    group::{Group, Member, Phase},
    offset_store::OffsetChange,
};
use crate::{
    error_code::{KafkaResult, error_code},
    permissions::Permissions,
};

/// The protocol type that is reported for a group that has offsets and no members.
const CONSUMER: &str = "consumer";
/// The number of groups that one request loads at once. It is small because a group's offsets can take 16 MiB.
const CONCURRENT_DESCRIPTIONS: usize = 4;

impl Coordinator {
    pub async fn describe_groups(
        &self,
        permissions: &Permissions,
        mut request: DescribeGroupsRequest,
    ) -> DescribeGroupsResponse {
        request.groups.sort();
        request.groups.dedup();
        let describe = |name: GroupId| async move {
            let described = self.describe_group(permissions, &name).await;
            let code = error_code(&described);
            described.unwrap_or_default().with_error_code(code).with_group_id(name)
        };
        let groups = stream::iter(request.groups).map(describe).buffered(CONCURRENT_DESCRIPTIONS).collect().await;
        DescribeGroupsResponse::default().with_groups(groups)
    }

    async fn describe_group(&self, permissions: &Permissions, name: &str) -> KafkaResult<DescribedGroup> {
        self.check_group(permissions, name)?;
        if let Some(active) = self.active.lock().get(name).and_then(describe) {
            return Ok(active);
        }
        Ok(match self.committed_offsets(permissions, name).await?.is_empty() {
            true => DescribedGroup::default().with_group_state("Dead".into()),
            false => DescribedGroup::default().with_group_state("Empty".into()).with_protocol_type(CONSUMER.into()),
        })
    }

    /// Lists the groups that this node coordinates. Clients send the request to every node.
    pub async fn list_groups(&self, permissions: &Permissions) -> ListGroupsResponse {
        let stored = match self.offset_store.group_names(|key| self.coordinates(key)).await {
            Ok(names) => names,
            Err(error) => return ListGroupsResponse::default().with_error_code(self.report_store_error(&error).code()),
        };
        let mut all: BTreeMap<String, String> = stored.into_iter().map(|name| (name, CONSUMER.into())).collect();
        all.extend(self.active.lock().iter().filter_map(|(name, group)| Some((name.clone(), protocol_type(group)?))));
        let groups =
            all.into_iter().filter(|(name, _)| permissions.may_use_group(name)).map(|(name, protocol_type)| {
                ListedGroup::default().with_group_id(GroupId(name.into())).with_protocol_type(protocol_type.into())
            });
        ListGroupsResponse::default().with_groups(groups.collect())
    }

    pub async fn delete_groups(&self, permissions: &Permissions, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
        let mut results = Vec::new();
        for name in request.groups_names {
            let code = error_code(&self.delete_group(permissions, &name).await);
            results.push(DeletableGroupResult::default().with_group_id(name).with_error_code(code));
        }
        DeleteGroupsResponse::default().with_results(results)
    }

    async fn delete_group(&self, permissions: &Permissions, name: &str) -> KafkaResult<()> {
        let offsets = self.committed_offsets(permissions, name).await?;
        let deleted = match self.active.lock().get(name) {
            Some(group) if !group.members.is_empty() => return Err(ResponseError::NonEmptyGroup),
            _ if offsets.is_empty() => return Err(ResponseError::GroupIdNotFound),
            // A client may not change the offsets of topics that it may not read.
            _ if offsets.keys().any(|topic| permissions.check_topic(topic).is_err()) => {
                return Err(ResponseError::GroupAuthorizationFailed);
            }
            _ => self.offset_store.apply(name, OffsetChange::Delete),
        };
        deleted.await.map_err(|error| self.report_store_error(&error))
    }
}

fn protocol_type(group: &Group) -> Option<String> {
    group.members.values().next().map(|member| member.profile.protocol_type.clone())
}

/// Describes an active group, or returns `None` if it has no members.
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
            .with_client_id(profile.client.id.clone().into())
            .with_client_host(format!("/{}", profile.client.address).into())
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
