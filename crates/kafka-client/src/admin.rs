//! Reads and creates topics, ACLs and quotas. Any broker takes these requests.

use std::collections::BTreeMap;

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    host_port::HostPort,
};
use coldlog_core::backup::{Acl, Quota, TopicSettings};
use coldlog_format::kafka::{Offset, Topic, Uuid};
use kafka_protocol::{
    ResponseError,
    messages::{
        AlterClientQuotasRequest, CreateAclsRequest, CreateTopicsRequest, DeleteRecordsRequest, DescribeAclsRequest,
        DescribeClientQuotasRequest, DescribeConfigsRequest,
        alter_client_quotas_request::{EntityData, EntryData, OpData},
        create_acls_request::AclCreation,
        create_topics_request::{CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig},
        delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic},
        describe_configs_request::DescribeConfigsResource,
    },
    protocol::StrBytes,
};

use crate::client::{KafkaClient, check_error_code, topic_name};

const TOPIC_RESOURCE: i8 = 2;
/// The source of a setting that was made on the topic itself.
const DYNAMIC_TOPIC_CONFIG: i8 = 1;
/// The value of an ACL filter that matches everything.
const ANY: i8 = 1;
const BROKER_TIMEOUT_MS: i32 = 10_000;

/// A topic to create.
pub struct NewTopic<'a> {
    /// The topic's name.
    pub name: &'a Topic,
    /// The brokers of each partition's replicas.
    pub replicas: Vec<&'a [i32]>,
    /// The topic's own settings.
    pub settings: &'a BTreeMap<String, String>,
}

/// Converts an error code to an error that has the broker's own message.
fn check(code: i16, message: &Option<StrBytes>) -> Result<()> {
    // A broker explains a denial with a dump of the request.
    let is_useful = |error: &Error, message: &str| !message.is_empty() && error.kind != Kind::Denied;
    check_error_code(code).map_err(|error| match message.as_deref().filter(|message| is_useful(&error, message)) {
        Some(message) => Error::new(error.kind, format!("{error}: {message}")),
        None => error,
    })
}

fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

/// Sorts the triples of a name, a value and a source into a topic's settings.
fn topic_settings(all: impl Iterator<Item = (StrBytes, Option<StrBytes>, i8)>) -> TopicSettings {
    let mut settings = TopicSettings::default();
    for (name, value, source) in all {
        let Some(value) = value else { continue };
        let setting = || (name.to_string(), value.to_string());
        settings.overrides.extend((source == DYNAMIC_TOPIC_CONFIG).then(setting));
        settings.effective.extend(TopicSettings::DECISIVE.contains(&name.as_str()).then(setting));
    }
    settings
}

impl KafkaClient {
    /// Reads the settings of these topics.
    pub async fn topic_settings(
        &self,
        broker: &HostPort,
        topics: &[&Topic],
    ) -> Result<BTreeMap<Topic, Result<TopicSettings>>> {
        let resource = |topic: &&Topic| {
            let resource = DescribeConfigsResource::default().with_resource_type(TOPIC_RESOURCE);
            resource.with_resource_name(text(topic.as_str())).with_configuration_keys(None)
        };
        let request = DescribeConfigsRequest::default().with_resources(topics.iter().map(resource).collect());
        let results = self.call(broker, &request, 4).await?.results.into_iter().filter_map(|result| {
            let settings = result.configs.into_iter().map(|it| (it.name, it.value, it.config_source));
            let settings = match result.error_code == ResponseError::TopicAuthorizationFailed.code() {
                true => Err(Error::new(
                    Kind::Denied,
                    "this user may not read the topic's settings; allow it DescribeConfigs",
                )),
                false => check(result.error_code, &result.error_message).map(|()| topic_settings(settings)),
            };
            Some((Topic::new(&result.resource_name).ok()?, settings))
        });
        Ok(results.collect())
    }

    /// Creates a topic or, with `validate_only`, checks that it could be created. Returns the id and the settings
    /// that it gets.
    pub async fn create_topic(
        &self,
        broker: &HostPort,
        topic: NewTopic<'_>,
        validate_only: bool,
    ) -> Result<(Uuid, TopicSettings)> {
        let assignment = |(number, replicas): (i32, &[i32])| {
            let brokers = replicas.iter().map(|id| (*id).into()).collect();
            CreatableReplicaAssignment::default().with_partition_index(number).with_broker_ids(brokers)
        };
        let setting = |(name, value): (&String, &String)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let topic = CreatableTopic::default()
            .with_name(topic_name(topic.name))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments((0..).zip(topic.replicas).map(assignment).collect())
            .with_configs(topic.settings.iter().map(setting).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(BROKER_TIMEOUT_MS);
        let result = self.call(broker, &request.with_validate_only(validate_only), 7).await?.topics.pop();
        let result = result.ok_or_else(|| Error::new(Kind::Unavailable, "the broker's response lacks the topic"))?;
        if result.error_code == ResponseError::TopicAuthorizationFailed.code() {
            bail!(Denied, "this user may not create the topic; log in as a super user of the cluster");
        }
        check(result.error_code, &result.error_message)?;
        check_error_code(result.topic_config_error_code)?;
        let settings = result.configs.into_iter().flatten().map(|it| (it.name, it.value, it.config_source));
        Ok((Uuid(result.topic_id.into_bytes()), topic_settings(settings)))
    }

    /// Moves a partition's log start up to `offset`.
    pub async fn delete_records(&self, leader: &HostPort, topic: &Topic, partition: i32, offset: Offset) -> Result<()> {
        let partition = DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset.0);
        let topic = DeleteRecordsTopic::default().with_name(topic_name(topic)).with_partitions(vec![partition]);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(BROKER_TIMEOUT_MS);
        let reply = self.call(leader, &request, 2).await?;
        reply
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .try_for_each(|answer| check_error_code(answer.error_code))
    }

    /// Lists all ACLs. A cluster without an authorizer has none.
    pub async fn acls(&self, broker: &HostPort) -> Result<Vec<Acl>> {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(ANY)
            .with_resource_name_filter(None)
            .with_pattern_type_filter(ANY)
            .with_principal_filter(None)
            .with_host_filter(None)
            .with_operation(ANY)
            .with_permission_type(ANY);
        let reply = self.call(broker, &request, 2).await?;
        if reply.error_code != ResponseError::SecurityDisabled.code() {
            check(reply.error_code, &reply.error_message)?;
        }
        let mut acls = Vec::new();
        for resource in reply.resources {
            acls.extend(resource.acls.iter().map(|acl| Acl {
                resource_type: resource.resource_type,
                resource_name: resource.resource_name.to_string(),
                pattern_type: resource.pattern_type,
                principal: acl.principal.to_string(),
                host: acl.host.to_string(),
                operation: acl.operation,
                permission_type: acl.permission_type,
            }));
        }
        acls.sort();
        Ok(acls)
    }

    /// Returns false if the cluster has no authorizer, and so cannot store ACLs.
    pub async fn has_authorizer(&self, broker: &HostPort) -> Result<bool> {
        let request = DescribeAclsRequest::default().with_resource_type_filter(ANY).with_pattern_type_filter(ANY);
        let reply = self.call(broker, &request.with_operation(ANY).with_permission_type(ANY), 2).await?;
        Ok(reply.error_code != ResponseError::SecurityDisabled.code())
    }

    /// Creates ACLs in one request, so that none of them can take away the right to create the others.
    pub async fn create_acls(&self, broker: &HostPort, acls: &[Acl]) -> Result<()> {
        let creation = |acl: &Acl| {
            AclCreation::default()
                .with_resource_type(acl.resource_type)
                .with_resource_name(text(&acl.resource_name))
                .with_resource_pattern_type(acl.pattern_type)
                .with_principal(text(&acl.principal))
                .with_host(text(&acl.host))
                .with_operation(acl.operation)
                .with_permission_type(acl.permission_type)
        };
        let request = CreateAclsRequest::default().with_creations(acls.iter().map(creation).collect());
        self.call(broker, &request, 2).await?.results.iter().try_for_each(|it| check(it.error_code, &it.error_message))
    }

    /// Lists all client quotas.
    pub async fn quotas(&self, broker: &HostPort) -> Result<Vec<Quota>> {
        let reply = self.call(broker, &DescribeClientQuotasRequest::default(), 1).await?;
        check(reply.error_code, &reply.error_message)?;
        let quotas = reply.entries.into_iter().flatten().map(|entry| Quota {
            entity: entry
                .entity
                .iter()
                .map(|it| (it.entity_type.to_string(), it.entity_name.as_deref().map(String::from)))
                .collect(),
            values: entry.values.iter().map(|it| (it.key.to_string(), it.value)).collect(),
        });
        let mut quotas: Vec<Quota> = quotas.collect();
        quotas.sort_by(|a, b| a.entity.cmp(&b.entity));
        Ok(quotas)
    }

    /// Sets client quotas.
    pub async fn set_quotas(&self, broker: &HostPort, quotas: &[Quota]) -> Result<()> {
        let entity = |(kind, name): (&String, &Option<String>)| {
            EntityData::default().with_entity_type(text(kind)).with_entity_name(name.as_deref().map(text))
        };
        let value = |(key, value): (&String, &f64)| OpData::default().with_key(text(key)).with_value(*value);
        let entry = |quota: &Quota| {
            let entry = EntryData::default().with_entity(quota.entity.iter().map(entity).collect());
            entry.with_ops(quota.values.iter().map(value).collect())
        };
        let request = AlterClientQuotasRequest::default().with_entries(quotas.iter().map(entry).collect());
        self.call(broker, &request, 1).await?.entries.iter().try_for_each(|it| check(it.error_code, &it.error_message))
    }
}
