//! Who a connection is, by SASL or by its certificate. Each request is judged by the configuration then in force.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_core::{
    auth::{
        Access, Client, Credential, PeerCertificate, Token,
        scram::{Challenge, Hash},
    },
    config::Config,
};
use coldlog_format::kafka::Topic;
use kafka_protocol::{
    ResponseError,
    messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse},
};

use super::Answer;

const MECHANISMS: [(&str, Option<Hash>); 3] =
    [("SCRAM-SHA-512", Some(Hash::Sha512)), ("SCRAM-SHA-256", Some(Hash::Sha256)), ("PLAIN", None)];
/// Slows guessing, and a client that tries again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct Login {
    is_tls: bool,
    certificate: Option<PeerCertificate>,
    stage: Stage,
    /// After version 0 of the handshake, SASL's messages come as frames of their own.
    is_bare: bool,
}

enum Stage {
    Unnamed,
    Chosen(Option<Hash>),
    Challenged(Box<Challenge>),
    Known(Token),
    Failed(Error),
}

/// What one request may touch.
pub struct Permit {
    config: Arc<Config>,
    /// None if the configuration has no clients.
    client: Option<String>,
    allows_anonymous: bool,
}

impl Permit {
    fn client(&self) -> Option<&Client> {
        self.config.access.clients.get(self.client.as_ref()?)
    }

    /// A forbidden topic gets the same answer whether or not it exists.
    pub fn topic(&self, name: &str) -> Answer<Topic> {
        if self.client().is_some_and(|client| !client.topics.includes(name)) {
            return Err(ResponseError::TopicAuthorizationFailed);
        }
        let topic = Topic::new(name).map_err(|_| ResponseError::InvalidTopicException)?;
        if !self.may_decrypt() && self.config.policies.of(&topic).encryption_key.is_some() {
            return Err(ResponseError::TopicAuthorizationFailed);
        }
        Ok(topic)
    }

    pub fn may_decrypt(&self) -> bool {
        self.client.is_some() || self.allows_anonymous
    }

    pub fn includes_group(&self, name: &str) -> bool {
        self.client().is_none_or(|client| client.groups.includes(name))
    }
}

impl Login {
    pub fn plaintext() -> Self {
        Self { is_tls: false, certificate: None, stage: Stage::Unnamed, is_bare: false }
    }

    pub fn over_tls(certificate: Option<PeerCertificate>) -> Self {
        Self { is_tls: true, certificate, ..Self::plaintext() }
    }

    pub fn permit(&self, config: Arc<Config>, allows_anonymous: bool) -> Result<Permit> {
        let access = &config.access;
        let client = match &self.stage {
            _ if access.tls.is_some() && !self.is_tls => bail!(Denied, "the endpoint now has [tls]"),
            _ if access.clients.is_empty() => None,
            Stage::Known(token) => Some(access.identify(Some(token), None)?.0),
            Stage::Unnamed if self.certificate.is_some() => Some(access.identify(None, self.certificate.as_ref())?.0),
            _ => bail!(Denied, "it has not logged in with SASL, nor shown a certificate"),
        };
        Ok(Permit { client: client.map(Into::into), config, allows_anonymous })
    }

    pub fn expects_bare_frame(&self) -> bool {
        self.is_bare && matches!(self.stage, Stage::Chosen(_) | Stage::Challenged(_))
    }

    pub fn check_not_failed(&self) -> Result<()> {
        if let Stage::Failed(error) = &self.stage { Err(error.clone()) } else { Ok(()) }
    }

    pub fn shake_hands(
        &mut self,
        access: &Access,
        request: SaslHandshakeRequest,
        version: i16,
    ) -> SaslHandshakeResponse {
        let offered = if access.clients.is_empty() { &[] } else { &MECHANISMS[..] };
        let refuse = |code: ResponseError, why| (Stage::Failed(Error::new(Kind::Denied, why)), code.code());
        let (stage, error_code) = match offered.iter().find(|(name, _)| request.mechanism == **name) {
            _ if !matches!(self.stage, Stage::Unnamed) => {
                refuse(ResponseError::IllegalSaslState, "it began SASL twice")
            }
            Some((_, hash)) => (Stage::Chosen(*hash), 0),
            None if offered.is_empty() => {
                refuse(ResponseError::UnsupportedSaslMechanism, "it uses SASL, and there are no [clients]")
            }
            None => refuse(ResponseError::UnsupportedSaslMechanism, "its SASL mechanism is neither PLAIN nor SCRAM"),
        };
        (self.stage, self.is_bare) = (stage, version == 0);
        let mechanisms = offered.iter().map(|(name, _)| (*name).into());
        SaslHandshakeResponse::default().with_error_code(error_code).with_mechanisms(mechanisms.collect())
    }

    pub async fn authenticate(
        &mut self,
        access: &Access,
        request: SaslAuthenticateRequest,
    ) -> SaslAuthenticateResponse {
        match self.step(access, request.auth_bytes).await {
            Ok(bytes) => SaslAuthenticateResponse::default().with_error_message(None).with_auth_bytes(bytes),
            Err(error) => SaslAuthenticateResponse::default()
                .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                .with_error_message(Some(error.to_string().into())),
        }
    }

    /// Takes one SASL message, and gives the answer.
    pub async fn step(&mut self, access: &Access, message: Bytes) -> Result<Bytes> {
        match next_stage(std::mem::replace(&mut self.stage, Stage::Unnamed), access, message).await {
            Ok((stage, answer)) => {
                self.stage = stage;
                Ok(answer.into())
            }
            Err(error) => {
                self.stage = Stage::Failed(error.clone());
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                Err(error)
            }
        }
    }
}

async fn next_stage(stage: Stage, access: &Access, message: Bytes) -> Result<(Stage, String)> {
    // An unknown user goes through the same steps, with a token that nobody knows.
    let token_of = |user: &str| match access.clients.get(user) {
        Some(Client { credential: Credential::Token(token), .. }) => token.clone(),
        _ => Token::new(&rand::random::<[u8; 32]>()),
    };
    let proved = match stage {
        Stage::Chosen(None) => match message.split(|byte| *byte == 0).collect::<Vec<_>>()[..] {
            [acting_as, user, password] if acting_as.is_empty() || acting_as == user => {
                let token = token_of(&String::from_utf8_lossy(user));
                (token == Token::new(password)).then(|| (token, String::new()))
            }
            _ => None,
        },
        Stage::Chosen(Some(hash)) => {
            let challenge = Challenge::new(hash, &message)?;
            let answer = challenge.message.clone();
            return Ok((Stage::Challenged(challenge.into()), answer));
        }
        Stage::Challenged(challenge) => {
            let token = token_of(&challenge.user);
            blocking(move || Ok(challenge.verify(&message, &token)?.map(|answer| (token, answer)))).await?
        }
        _ => bail!(Denied, "a SASL message came out of turn"),
    };
    let Some((token, answer)) = proved else { bail!(Denied, "the user name or the password is wrong") };
    Ok((Stage::Known(token), answer))
}
