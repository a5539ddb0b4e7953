//! Authenticates a connection with SASL or with its TLS client certificate.
//!
//! The credential is checked again for each request, so a configuration reload also applies to open connections.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_core::{
    auth::{
        AccessConfig, Client, Credential, PeerCertificate, Token,
        scram::{ScramHash, ServerExchange},
    },
    config::Config,
};
use kafka_protocol::{
    ResponseError,
    messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse},
};

use crate::permissions::Permissions;

const MECHANISMS: [(&str, Mechanism); 3] = [
    ("SCRAM-SHA-512", Mechanism::Scram(ScramHash::Sha512)),
    ("SCRAM-SHA-256", Mechanism::Scram(ScramHash::Sha256)),
    ("PLAIN", Mechanism::Plain),
];
/// Slows down password guessing, and clients that retry without a backoff.
const FAILURE_DELAY: Duration = Duration::from_millis(100);

/// The authentication state of one connection.
pub struct Login {
    is_tls: bool,
    certificate: Option<PeerCertificate>,
    state: SaslState,
    /// Whether SASL messages arrive as frames with no Kafka header, as they do after version 0 of SaslHandshake.
    uses_raw_frames: bool,
}

#[derive(Clone, Copy)]
enum Mechanism {
    Plain,
    Scram(ScramHash),
}

enum SaslState {
    NotStarted,
    MechanismChosen(Mechanism),
    Challenged(Box<ServerExchange>),
    Authenticated(Token),
    Failed(Error),
}

impl Login {
    pub fn plaintext() -> Self {
        Self { is_tls: false, certificate: None, state: SaslState::NotStarted, uses_raw_frames: false }
    }

    pub fn over_tls(certificate: Option<PeerCertificate>) -> Self {
        Self { is_tls: true, certificate, ..Self::plaintext() }
    }

    /// Returns the client's permissions under `config`, or an error if the connection is not authenticated under it.
    pub fn permissions(&self, config: Arc<Config>, allows_anonymous: bool) -> Result<Permissions> {
        let access = &config.access;
        let client = match &self.state {
            _ if access.tls.is_some() && !self.is_tls => {
                bail!(Denied, "the endpoint now has [tls]; connect again, with TLS")
            }
            _ if access.clients.is_empty() => None,
            SaslState::Authenticated(token) => Some(access.identify(Some(token), None)?.0),
            SaslState::NotStarted if self.certificate.is_some() => {
                Some(access.identify(None, self.certificate.as_ref())?.0)
            }
            _ => bail!(Denied, "the client has neither logged in with SASL nor sent a certificate"),
        };
        let client_name = client.map(Into::into);
        Ok(Permissions::new(config, client_name, allows_anonymous))
    }

    /// Returns true if the next frame is a SASL message and not a Kafka request.
    pub fn expects_raw_frame(&self) -> bool {
        self.uses_raw_frames && matches!(self.state, SaslState::MechanismChosen(_) | SaslState::Challenged(_))
    }

    /// Fails if the login has failed. The connection calls this after it has sent a response, so the client gets the
    /// response before the connection closes.
    pub fn check_not_failed(&self) -> Result<()> {
        if let SaslState::Failed(error) = &self.state { Err(error.clone()) } else { Ok(()) }
    }

    pub fn sasl_handshake(
        &mut self,
        access: &AccessConfig,
        request: SaslHandshakeRequest,
        version: i16,
    ) -> SaslHandshakeResponse {
        let offered = if access.clients.is_empty() { &[] } else { &MECHANISMS[..] };
        let refuse = |code: ResponseError, message| (SaslState::Failed(Error::new(Kind::Denied, message)), code.code());
        let (state, error_code) = match offered.iter().find(|(name, _)| request.mechanism == **name) {
            _ if !matches!(self.state, SaslState::NotStarted) => {
                refuse(ResponseError::IllegalSaslState, "the client sent a second SASL handshake")
            }
            Some((_, mechanism)) => (SaslState::MechanismChosen(*mechanism), 0),
            None if offered.is_empty() => refuse(
                ResponseError::UnsupportedSaslMechanism,
                "the client uses SASL, but the configuration has no [clients]",
            ),
            None => refuse(
                ResponseError::UnsupportedSaslMechanism,
                "the client's SASL mechanism is not PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512",
            ),
        };
        self.state = state;
        self.uses_raw_frames = version == 0;
        let mechanisms = offered.iter().map(|(name, _)| (*name).into());
        SaslHandshakeResponse::default().with_error_code(error_code).with_mechanisms(mechanisms.collect())
    }

    pub async fn sasl_authenticate(
        &mut self,
        access: &AccessConfig,
        request: SaslAuthenticateRequest,
    ) -> SaslAuthenticateResponse {
        match self.handle_sasl_message(access, request.auth_bytes).await {
            Ok(bytes) => SaslAuthenticateResponse::default().with_error_message(None).with_auth_bytes(bytes),
            Err(error) => SaslAuthenticateResponse::default()
                .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                .with_error_message(Some(error.to_string().into())),
        }
    }

    /// Processes one SASL message, and returns the server's response.
    pub async fn handle_sasl_message(&mut self, access: &AccessConfig, message: Bytes) -> Result<Bytes> {
        match next_state(std::mem::replace(&mut self.state, SaslState::NotStarted), access, message).await {
            Ok((state, response)) => {
                self.state = state;
                Ok(response.into())
            }
            Err(error) => {
                self.state = SaslState::Failed(error.clone());
                tokio::time::sleep(FAILURE_DELAY).await;
                Err(error)
            }
        }
    }
}

/// Returns the state that follows a SASL message, and the server's response.
async fn next_state(state: SaslState, access: &AccessConfig, message: Bytes) -> Result<(SaslState, String)> {
    // An unknown user gets a random token, so that the exchange does not reveal which users exist.
    let token_of = |user: &str| match access.clients.get(user) {
        Some(Client { credential: Credential::Token(token), .. }) => token.clone(),
        _ => Token::new(&rand::random::<[u8; 32]>()),
    };
    let verified = match state {
        SaslState::MechanismChosen(Mechanism::Plain) => {
            match message.split(|byte| *byte == 0).collect::<Vec<_>>()[..] {
                [authorization_id, user, password] if authorization_id.is_empty() || authorization_id == user => {
                    let token = token_of(&String::from_utf8_lossy(user));
                    (token == Token::new(password)).then(|| (token, String::new()))
                }
                _ => None,
            }
        }
        SaslState::MechanismChosen(Mechanism::Scram(hash)) => {
            let challenge = ServerExchange::new(hash, &message)?;
            let response = challenge.message.clone();
            return Ok((SaslState::Challenged(challenge.into()), response));
        }
        SaslState::Challenged(challenge) => {
            let token = token_of(&challenge.user);
            blocking(move || Ok(challenge.verify(&message, &token)?.map(|response| (token, response)))).await?
        }
        _ => bail!(Denied, "a SASL message arrived out of order"),
    };
    let Some((token, response)) = verified else { bail!(Denied, "the user name or the password is wrong") };
    Ok((SaslState::Authenticated(token), response))
}
