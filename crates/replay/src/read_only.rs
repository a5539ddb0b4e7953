//! Refuses requests that would write, with errors that no client retries.

use coldlog_common::error::{Result, bail};
use kafka_protocol::{ResponseError, messages::*, protocol::StrBytes};

use crate::{requests::Request, wire::Reply};

pub const MESSAGE: &str = "this is a coldlog replay endpoint, which is read-only";
const REFUSED: i16 = ResponseError::PolicyViolation.code();

/// Builds the error response to a write. An error closes the connection.
pub fn refuse(mut request: Request, reply: Reply) -> Result<Reply> {
    match request.api {
        ApiKey::Produce => match request.body::<ProduceRequest>()? {
            // A producer with acks=0 reads no response, so only a closed connection tells it of the failure.
            body if body.acks == 0 => bail!(Refused, "{MESSAGE}"),
            body => reply.with(&produce(body)),
        },
        ApiKey::InitProducerId => reply.with(&init_producer_id()),
        ApiKey::CreateTopics => reply.with(&create_topics(request.body()?)),
        ApiKey::DeleteTopics => reply.with(&delete_topics(request.body()?)),
        ApiKey::CreatePartitions => reply.with(&create_partitions(request.body()?)),
        ApiKey::DeleteRecords => reply.with(&delete_records(request.body()?)),
        ApiKey::AlterConfigs => reply.with(&alter_configs(request.body()?)),
        ApiKey::IncrementalAlterConfigs => reply.with(&incremental_alter_configs(request.body()?)),
        _ => bail!(Invalid, "the {} API is not supported", request.api_name),
    }
}

fn message() -> Option<StrBytes> {
    Some(MESSAGE.into())
}

fn produce(request: ProduceRequest) -> ProduceResponse {
    use produce_response::{PartitionProduceResponse, TopicProduceResponse};
    let refused =
        PartitionProduceResponse::default().with_error_code(REFUSED).with_base_offset(-1).with_error_message(message());
    let topics = request.topic_data.into_iter().map(|topic| {
        let partitions = topic.partition_data.iter().map(|partition| refused.clone().with_index(partition.index));
        TopicProduceResponse::default().with_name(topic.name).with_partition_responses(partitions.collect())
    });
    ProduceResponse::default().with_responses(topics.collect())
}

/// Returns an authorization error, because librdkafka retries after any other.
fn init_producer_id() -> InitProducerIdResponse {
    InitProducerIdResponse::default().with_error_code(ResponseError::ClusterAuthorizationFailed.code())
}

fn create_topics(request: CreateTopicsRequest) -> CreateTopicsResponse {
    let refused =
        create_topics_response::CreatableTopicResult::default().with_error_code(REFUSED).with_error_message(message());
    let topics = request.topics.into_iter().map(|topic| refused.clone().with_name(topic.name));
    CreateTopicsResponse::default().with_topics(topics.collect())
}

fn delete_topics(request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let refused = delete_topics_response::DeletableTopicResult::default().with_error_code(REFUSED);
    let topics = request.topic_names.into_iter().map(|name| refused.clone().with_name(Some(name)));
    DeleteTopicsResponse::default().with_responses(topics.collect())
}

fn create_partitions(request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    use create_partitions_response::CreatePartitionsTopicResult;
    let refused = CreatePartitionsTopicResult::default().with_error_code(REFUSED).with_error_message(message());
    let topics = request.topics.into_iter().map(|topic| refused.clone().with_name(topic.name));
    CreatePartitionsResponse::default().with_results(topics.collect())
}

fn delete_records(request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    use delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
    let refused = DeleteRecordsPartitionResult::default().with_error_code(REFUSED).with_low_watermark(-1);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions =
            topic.partitions.iter().map(|partition| refused.clone().with_partition_index(partition.partition_index));
        DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

fn alter_configs(request: AlterConfigsRequest) -> AlterConfigsResponse {
    use alter_configs_response::AlterConfigsResourceResponse;
    let refused = AlterConfigsResourceResponse::default().with_error_code(REFUSED).with_error_message(message());
    let resources = request.resources.into_iter();
    let resources = resources.map(|resource| {
        refused.clone().with_resource_type(resource.resource_type).with_resource_name(resource.resource_name)
    });
    AlterConfigsResponse::default().with_responses(resources.collect())
}

fn incremental_alter_configs(request: IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse {
    use incremental_alter_configs_response::AlterConfigsResourceResponse;
    let refused = AlterConfigsResourceResponse::default().with_error_code(REFUSED).with_error_message(message());
    let resources = request.resources.into_iter();
    let resources = resources.map(|resource| {
        refused.clone().with_resource_type(resource.resource_type).with_resource_name(resource.resource_name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(resources.collect())
}
