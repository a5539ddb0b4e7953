//! Replies to writes, with errors that no client retries.

use kafka_protocol::{ResponseError, messages::*, protocol::StrBytes};

pub const WHY: &str = "this is a coldlog replay endpoint, which is read-only";
const REFUSED: i16 = ResponseError::PolicyViolation.code();

fn why() -> Option<StrBytes> {
    Some(WHY.into())
}

pub fn produce(request: ProduceRequest) -> ProduceResponse {
    use produce_response::{PartitionProduceResponse, TopicProduceResponse};
    let refused =
        PartitionProduceResponse::default().with_error_code(REFUSED).with_base_offset(-1).with_error_message(why());
    let topics = request.topic_data.into_iter().map(|topic| {
        let partitions = topic.partition_data.iter().map(|partition| refused.clone().with_index(partition.index));
        TopicProduceResponse::default().with_name(topic.name).with_partition_responses(partitions.collect())
    });
    ProduceResponse::default().with_responses(topics.collect())
}

/// librdkafka tries again after any other error.
pub fn init_producer_id() -> InitProducerIdResponse {
    InitProducerIdResponse::default().with_error_code(ResponseError::ClusterAuthorizationFailed.code())
}

pub fn create_topics(request: CreateTopicsRequest) -> CreateTopicsResponse {
    let refused =
        create_topics_response::CreatableTopicResult::default().with_error_code(REFUSED).with_error_message(why());
    let topics = request.topics.into_iter().map(|topic| refused.clone().with_name(topic.name));
    CreateTopicsResponse::default().with_topics(topics.collect())
}

pub fn delete_topics(request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let refused = delete_topics_response::DeletableTopicResult::default().with_error_code(REFUSED);
    let topics = request.topic_names.into_iter().map(|name| refused.clone().with_name(Some(name)));
    DeleteTopicsResponse::default().with_responses(topics.collect())
}

pub fn create_partitions(request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    use create_partitions_response::CreatePartitionsTopicResult;
    let refused = CreatePartitionsTopicResult::default().with_error_code(REFUSED).with_error_message(why());
    let topics = request.topics.into_iter().map(|topic| refused.clone().with_name(topic.name));
    CreatePartitionsResponse::default().with_results(topics.collect())
}

pub fn delete_records(request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    use delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
    let refused = DeleteRecordsPartitionResult::default().with_error_code(REFUSED).with_low_watermark(-1);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions =
            topic.partitions.iter().map(|asked| refused.clone().with_partition_index(asked.partition_index));
        DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

pub fn alter_configs(request: AlterConfigsRequest) -> AlterConfigsResponse {
    use alter_configs_response::AlterConfigsResourceResponse;
    let refused = AlterConfigsResourceResponse::default().with_error_code(REFUSED).with_error_message(why());
    let resources = request.resources.into_iter();
    let resources =
        resources.map(|it| refused.clone().with_resource_type(it.resource_type).with_resource_name(it.resource_name));
    AlterConfigsResponse::default().with_responses(resources.collect())
}

pub fn incremental_alter_configs(request: IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse {
    use incremental_alter_configs_response::AlterConfigsResourceResponse;
    let refused = AlterConfigsResourceResponse::default().with_error_code(REFUSED).with_error_message(why());
    let resources = request.resources.into_iter();
    let resources =
        resources.map(|it| refused.clone().with_resource_type(it.resource_type).with_resource_name(it.resource_name));
    IncrementalAlterConfigsResponse::default().with_responses(resources.collect())
}
