//! Decides which topics and groups a request may use.

use std::sync::Arc;

use coldlog_core::{auth::Client, config::Config};
use coldlog_format::kafka::Topic;
use kafka_protocol::ResponseError;

use crate::error_code::KafkaResult;

/// A client's permissions under the configuration that was in force when its request arrived.
pub struct Permissions {
    config: Arc<Config>,
    /// The client's name, or `None` if the configuration has no clients.
    client_name: Option<String>,
    allows_anonymous: bool,
}

impl Permissions {
    pub fn new(config: Arc<Config>, client_name: Option<String>, allows_anonymous: bool) -> Self {
        Self { config, client_name, allows_anonymous }
    }

    /// Checks that the client may read a topic, and parses its name. The error does not reveal whether the topic
    /// exists.
    pub fn check_topic(&self, name: &str) -> KafkaResult<Topic> {
        if self.client().is_some_and(|client| !client.topics.includes(name)) {
            return Err(ResponseError::TopicAuthorizationFailed);
        }
        let topic = Topic::new(name).map_err(|_| ResponseError::InvalidTopicException)?;
        if !self.may_decrypt() && self.config.policies.policy_for(&topic).encryption_key.is_some() {
            return Err(ResponseError::TopicAuthorizationFailed);
        }
        Ok(topic)
    }

    /// Returns true if the client may read encrypted data.
    pub fn may_decrypt(&self) -> bool {
        self.client_name.is_some() || self.allows_anonymous
    }

    pub fn may_use_group(&self, name: &str) -> bool {
        self.client().is_none_or(|client| client.groups.includes(name))
    }

    fn client(&self) -> Option<&Client> {
        self.config.access.clients.get(self.client_name.as_ref()?)
    }
}
