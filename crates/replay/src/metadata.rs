//! What the endpoint says of its nodes and topics.

use std::time::Duration;

use coldlog_common::error::Result;
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        DescribeConfigsRequest, DescribeConfigsResponse, MetadataRequest, MetadataResponse, TopicName,
        describe_configs_response::DescribeConfigsResult,
        metadata_response::{MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic},
    },
};

use super::{
    Answer, Endpoint, code_of,
    login::Permit,
    topics::{FRESH, Shape},
};

pub const PARALLEL_LISTINGS: usize = 64;
/// Clients that ask about thousands of topics get older answers, so that they cause 50 topics' listings a second.
const AGE_A_TOPIC: Duration = Duration::from_millis(20);
const TOPIC_RESOURCE: i8 = 2;

impl Endpoint {
    pub async fn metadata(&self, permit: &Permit, request: MetadataRequest, version: i16) -> Result<MetadataResponse> {
        let asked = request.topics.filter(|topics| version > 0 || !topics.is_empty());
        let wants_all = asked.is_none();
        let mut names: Vec<TopicName> = match asked {
            Some(topics) => topics.into_iter().filter_map(|topic| topic.name).collect(),
            None => {
                // The reply has no place for an error, and must not pass for an empty archive.
                let all = self.topics.names().await.inspect_err(|error| _ = self.read_failure(error))?;
                let readable = all.iter().filter(|topic| permit.topic(topic.as_str()).is_ok());
                readable.map(|topic| TopicName(topic.to_string().into())).collect()
            }
        };
        names.sort();
        names.dedup();
        let age = FRESH.max(AGE_A_TOPIC * names.len() as u32);
        let describe = |name: TopicName| async move { self.describe(self.shape(permit, &name, age).await, name) };
        let mut topics: Vec<_> = stream::iter(names).map(describe).buffered(PARALLEL_LISTINGS).collect().await;
        topics.retain(|topic| !wants_all || topic.error_code != ResponseError::UnknownTopicOrPartition.code());
        let nodes = &self.settings.nodes;
        let brokers = nodes.iter().map(|(id, node)| {
            MetadataResponseBroker::default()
                .with_node_id(id)
                .with_host(node.host.clone().into())
                .with_port(node.port.into())
        });
        Ok(MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(self.settings.archive_id.to_string().into()))
            .with_controller_id(nodes.own().0)
            .with_topics(topics))
    }

    pub(super) async fn shape(&self, permit: &Permit, name: &str, age: Duration) -> Answer<Shape> {
        match self.topics.shape(&self.permitted_topic(permit, name)?, age).await {
            Ok(shape) => shape.ok_or(ResponseError::UnknownTopicOrPartition),
            Err(error) => {
                self.read_failure(&error);
                Err(ResponseError::LeaderNotAvailable)
            }
        }
    }

    fn describe(&self, shape: Answer<Shape>, name: TopicName) -> MetadataResponseTopic {
        let partitions = (0..shape.map_or(0, |shape| shape.partitions)).map(|number| {
            let leader = self.settings.nodes.leader(&name, number);
            MetadataResponsePartition::default()
                .with_partition_index(number)
                .with_leader_id(leader)
                .with_replica_nodes(vec![leader])
                .with_isr_nodes(vec![leader])
        });
        let topic =
            MetadataResponseTopic::default().with_error_code(code_of(&shape)).with_partitions(partitions.collect());
        topic.with_name(Some(name))
    }

    /// The archive has no settings of Kafka's, but `kafka-topics --describe` asks.
    pub async fn describe_configs(&self, permit: &Permit, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
        let mut results = Vec::new();
        for resource in request.resources {
            let error_code = match resource.resource_type {
                TOPIC_RESOURCE => code_of(&self.shape(permit, &resource.resource_name, Duration::MAX).await),
                _ => 0,
            };
            let result = DescribeConfigsResult::default().with_error_code(error_code).with_error_message(None);
            results.push(result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name));
        }
        DescribeConfigsResponse::default().with_results(results)
    }
}
