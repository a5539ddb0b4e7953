//! Handles Metadata and DescribeConfigs requests.

use std::{sync::Arc, time::Duration};

use coldlog_common::error::Result;
use coldlog_format::kafka::{Topic, Uuid};
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        DescribeConfigsRequest, DescribeConfigsResponse, MetadataRequest, MetadataResponse, TopicName,
        describe_configs_request::DescribeConfigsResource,
        describe_configs_response::DescribeConfigsResult,
        metadata_response::{MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic},
    },
};

use crate::{
    archive_reader::{ArchiveReader, CONCURRENT_LOOKUPS},
    error_code::{KafkaResult, error_code},
    nodes::{Broker, Nodes},
    permissions::Permissions,
    topic_cache::{METADATA_MAX_AGE, TopicInfo},
};

/// The age of listing that a request accepts, for each topic that it names. A request for many topics thus accepts
/// older listings, so that a client causes at most 50 topic listings a second.
const MAX_AGE_PER_TOPIC: Duration = Duration::from_millis(20);
/// The resource type of a topic in DescribeConfigs.
const TOPIC_RESOURCE: i8 = 2;

pub struct MetadataHandler {
    pub archive: Arc<ArchiveReader>,
    pub nodes: Arc<Nodes>,
    pub cluster_id: Uuid,
}

impl MetadataHandler {
    /// Describes the nodes and the requested topics. A request for all topics gets those that the client may read.
    pub async fn metadata(
        &self,
        permissions: &Permissions,
        request: MetadataRequest,
        version: i16,
    ) -> Result<MetadataResponse> {
        let requested = request.topics.filter(|topics| version > 0 || !topics.is_empty());
        let wants_all = requested.is_none();
        let mut names: Vec<TopicName> = match requested {
            Some(topics) => topics.into_iter().filter_map(|topic| topic.name).collect(),
            None => {
                // The response has no top-level error code, and an empty list would look like an empty archive. A
                // failure therefore closes the connection.
                let all =
                    self.archive.topics.names().await.inspect_err(|error| _ = self.archive.log_and_map_error(error))?;
                let readable = all.iter().filter(|topic| permissions.check_topic(topic.as_str()).is_ok());
                readable.map(|topic| TopicName(topic.to_string().into())).collect()
            }
        };
        names.sort();
        names.dedup();
        let max_age = METADATA_MAX_AGE.max(MAX_AGE_PER_TOPIC * names.len() as u32);
        let describe = |name: TopicName| async move {
            // An idle consumer of many topics asks for all of them every few minutes, which must not list them all.
            let is_current = max_age > METADATA_MAX_AGE
                && Topic::new(&name).is_ok_and(|topic| self.archive.topics.is_current(&topic));
            let max_age = if is_current { Duration::MAX } else { max_age };
            self.describe_topic(self.archive.topic(permissions, &name, max_age).await, name)
        };
        let mut topics: Vec<_> = stream::iter(names).map(describe).buffered(CONCURRENT_LOOKUPS).collect().await;
        topics.retain(|topic| !wants_all || topic.error_code != ResponseError::UnknownTopicOrPartition.code());
        let brokers = self.nodes.iter().map(|Broker { id, address }| {
            MetadataResponseBroker::default()
                .with_node_id(id)
                .with_host(address.host.clone().into())
                .with_port(address.port.into())
        });
        Ok(MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(self.cluster_id.to_string().into()))
            .with_controller_id(self.nodes.local().id)
            .with_topics(topics))
    }

    fn describe_topic(&self, info: KafkaResult<TopicInfo>, name: TopicName) -> MetadataResponseTopic {
        let partitions = (0..info.map_or(0, |info| info.partition_count)).map(|number| {
            let leader = self.nodes.leader(&name, number);
            MetadataResponsePartition::default()
                .with_partition_index(number)
                .with_leader_id(leader)
                .with_leader_epoch(self.archive.epochs.advertised(&name, number).0)
                .with_replica_nodes(vec![leader])
                .with_isr_nodes(vec![leader])
        });
        let topic =
            MetadataResponseTopic::default().with_error_code(error_code(&info)).with_partitions(partitions.collect());
        topic.with_name(Some(name))
    }

    /// Returns no settings for any resource. The archive stores none, but `kafka-topics --describe` needs a response.
    pub async fn describe_configs(
        &self,
        permissions: &Permissions,
        request: DescribeConfigsRequest,
    ) -> DescribeConfigsResponse {
        let describe = |resource: DescribeConfigsResource| async move {
            let code = match resource.resource_type {
                TOPIC_RESOURCE => {
                    error_code(&self.archive.topic(permissions, &resource.resource_name, Duration::MAX).await)
                }
                _ => 0,
            };
            let result = DescribeConfigsResult::default().with_error_code(code).with_error_message(None);
            result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name)
        };
        let results = stream::iter(request.resources).map(describe).buffered(CONCURRENT_LOOKUPS).collect().await;
        DescribeConfigsResponse::default().with_results(results)
    }
}
