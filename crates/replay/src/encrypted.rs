//! Keeps encrypted topics from clients that have not logged in.
//!
//! The policy says what is encrypted from now on, and each segment says whether it was. Either one requires a login.

use coldlog_format::kafka::Topic;
use kafka_protocol::ResponseError;

use super::{Answer, Endpoint, login::Permit, metrics::Refusal};

impl Endpoint {
    /// Like `Permit::topic`, and logs the remedy if the topic needs a login that nobody can make.
    pub(super) fn permitted_topic(&self, permit: &Permit, name: &str) -> Answer<Topic> {
        match permit.topic(name) {
            Err(ResponseError::TopicAuthorizationFailed) if !permit.may_decrypt() => Err(self.require_login(name)),
            answer => answer,
        }
    }

    /// Refuses an answer that came from an encrypted segment, unless the client may read those.
    pub(super) fn check_decryption(&self, permit: &Permit, topic: &Topic, is_encrypted: bool) -> Answer<()> {
        if is_encrypted && !permit.may_decrypt() { Err(self.require_login(topic.as_str())) } else { Ok(()) }
    }

    fn require_login(&self, topic: &str) -> ResponseError {
        self.metrics.refuse(
            Refusal::Login,
            format_args!(
                "refused to serve the encrypted topic {topic} without a login. Add a [clients.NAME] table to the \
                 configuration, or pass --allow-anonymous to serve it to anyone who can connect."
            ),
        );
        ResponseError::TopicAuthorizationFailed
    }
}
