//! One connection to a broker, with TLS and SASL.

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    host_port::HostPort,
    memory_budget::OverBudget,
    runtime::{blocking, with_timeout},
};
use coldlog_core::auth::scram::ClientExchange;
use coldlog_format::kafka::batch::MAX_BATCH_BYTES;
use kafka_protocol::{
    messages::{
        ApiVersionsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest, SaslHandshakeRequest,
        api_versions_response::ApiVersion,
    },
    protocol::{Decodable, Encodable, HeaderVersion, Request},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream, rustls::pki_types::ServerName};
use tokio_util::either::Either;

use crate::{
    settings::{BrokerSettings, Login, Mechanism},
    tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = MAX_BATCH_BYTES + (1 << 20);

/// Opens connections to brokers and logs in.
pub struct Connector {
    client_id: &'static str,
    tls: Option<TlsConnector>,
    sasl: Option<(Mechanism, Login)>,
}

/// A connection that sends one request at a time.
pub struct Connection {
    client_id: &'static str,
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    /// The API versions that the broker supports.
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    /// The largest response that may be read. A larger one fails with [`OverBudget`], and ruins the connection.
    pub max_reply_bytes: usize,
}

/// Creates the error for a peer that does not speak Kafka's protocol as expected.
fn protocol_error(error: impl std::fmt::Display) -> Error {
    Error::new(
        Kind::Unavailable,
        format!(
            "{error}; check that this is a Kafka listener, and that the TLS and SASL settings in [brokers] match it"
        ),
    )
}

impl Connector {
    pub fn new(settings: &BrokerSettings, client_id: &'static str) -> Result<Self> {
        Ok(Self {
            tls: settings.tls.then(|| tls::connector(settings)).transpose()?,
            sasl: settings.sasl.clone(),
            client_id,
        })
    }

    /// Connects to a broker, asks for its API versions, and logs in if SASL is configured.
    pub async fn connect(&self, broker: &HostPort) -> Result<Connection> {
        let tcp =
            with_timeout(CONNECT_TIMEOUT, async { Ok(TcpStream::connect((broker.host.as_str(), broker.port)).await?) })
                .await?;
        tcp.set_nodelay(true)?;
        let stream = match &self.tls {
            Some(tls) => Either::Right(Box::new(
                tls.connect(ServerName::try_from(broker.host.clone()).map_err(protocol_error)?, tcp)
                    .await
                    .context("TLS")?,
            )),
            None => Either::Left(tcp),
        };
        let mut connection = Connection {
            client_id: self.client_id,
            stream,
            versions: Vec::new(),
            correlation_id: 0,
            max_reply_bytes: usize::MAX,
        };
        connection.versions = connection.exchange(&ApiVersionsRequest::default(), 0).await?.api_keys;
        if let Some((mechanism, login)) = &self.sasl {
            connection.log_in(*mechanism, login).await.context("SASL")?;
        }
        Ok(connection)
    }
}

impl Connection {
    /// Sends a request and returns the response. Fails if the broker does not support this version of the API.
    pub async fn call<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        if !self
            .versions
            .iter()
            .any(|api| api.api_key == R::KEY && (api.min_version..=api.max_version).contains(&version))
        {
            bail!(
                Refused,
                "the broker does not support version {version} of Kafka API {}; coldlog needs Kafka 3.1 or later, \
                 and the address of a broker and not of a controller",
                R::KEY
            );
        }
        self.exchange(request, version).await
    }

    async fn exchange<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let header = header.with_correlation_id(self.correlation_id).with_client_id(Some(self.client_id.into()));
        let mut body = BytesMut::new();
        header
            .encode(&mut body, R::header_version(version))
            .and_then(|()| request.encode(&mut body, version))
            .map_err(|error| Error::new(Kind::Invalid, error))?;
        let mut frame = BytesMut::with_capacity(4 + body.len());
        frame.put_u32(body.len() as u32);
        frame.put(body);
        self.stream.write_all(&frame).await?;
        self.stream.flush().await?;
        let size = self.stream.read_u32().await.map_err(protocol_error)? as usize;
        if size > MAX_REPLY_BYTES {
            return Err(protocol_error("the response is too large"));
        }
        if size > self.max_reply_bytes {
            return Err(OverBudget::error("the response"));
        }
        let mut reply = vec![0; size];
        self.stream.read_exact(&mut reply).await?;
        let mut reply = Bytes::from(reply);
        if ResponseHeader::decode(&mut reply, R::Response::header_version(version))
            .map_err(protocol_error)?
            .correlation_id
            != self.correlation_id
        {
            return Err(protocol_error("the response belongs to another request"));
        }
        R::Response::decode(&mut reply, version).map_err(protocol_error)
    }

    async fn log_in(&mut self, mechanism: Mechanism, login: &Login) -> Result<()> {
        let handshake = self.call(&SaslHandshakeRequest::default().with_mechanism(mechanism.name().into()), 1).await?;
        if handshake.error_code != 0 {
            let offered: Vec<&str> = handshake.mechanisms.iter().map(|name| name.as_str()).collect();
            bail!(Denied, "the broker does not accept the mechanism {}; it offers {offered:?}", mechanism.name());
        }
        let Mechanism::Scram(hash) = mechanism else {
            return self.authenticate(format!("\0{}\0{}", login.user, login.password.text())).await.map(drop);
        };
        let greeting = ClientExchange::new(hash, &login.user);
        let password = login.password.clone();
        let challenge = self.authenticate(greeting.message()).await?;
        let (answer, expected) = blocking(move || greeting.answer(&challenge, password.text())).await?;
        if self.authenticate(answer).await? != expected {
            bail!(Denied, "the broker did not prove that it knows the password");
        }
        Ok(())
    }

    /// Sends one SASL message and returns the broker's reply.
    async fn authenticate(&mut self, message: String) -> Result<Bytes> {
        let reply = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 1).await?;
        if reply.error_code != 0 {
            bail!(Denied, "{}", reply.error_message.as_deref().unwrap_or("the broker refused the login"));
        }
        Ok(reply.auth_bytes)
    }
}
