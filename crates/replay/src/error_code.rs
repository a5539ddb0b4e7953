//! Results that reach the client as Kafka error codes.

use kafka_protocol::ResponseError;

/// The result for one topic, partition or group in a response. An error here does not close the connection.
pub type KafkaResult<T> = Result<T, ResponseError>;

/// Returns the value of a response's `error_code` field, which is 0 for success.
pub fn error_code<T>(result: &KafkaResult<T>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}
