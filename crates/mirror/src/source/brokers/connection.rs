//! One connection to a broker, with TLS and SASL.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    host_port::HostPort,
    runtime::{blocking, within},
};
use coldlog_core::auth::{Tls, scram::Greeting};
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
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider, pki_types::ServerName},
};
use tokio_util::either::Either;

use crate::settings::{BrokerSettings, Login, Mechanism};

const CONNECT_WITHIN: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = MAX_BATCH_BYTES + (1 << 20);

pub struct Dialer {
    tls: Option<TlsConnector>,
    sasl: Option<(Mechanism, Login)>,
}

pub struct Connection {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    versions: Vec<ApiVersion>,
    calls: i32,
}

fn garbled(error: impl std::fmt::Display) -> Error {
    Error::new(
        Kind::Unavailable,
        format!("{error}; is it a Kafka listener, with the TLS and SASL that [brokers] says?"),
    )
}

impl Dialer {
    pub fn new(settings: &BrokerSettings) -> Result<Self> {
        Ok(Self { tls: settings.tls.then(|| connector(settings)).transpose()?, sasl: settings.sasl.clone() })
    }

    pub async fn connect(&self, broker: &HostPort) -> Result<Connection> {
        let plain =
            within(CONNECT_WITHIN, async { Ok(TcpStream::connect((broker.host.as_str(), broker.port)).await?) })
                .await?;
        plain.set_nodelay(true)?;
        let stream = match &self.tls {
            Some(tls) => Either::Right(Box::new(
                tls.connect(ServerName::try_from(broker.host.clone()).map_err(garbled)?, plain).await.context("TLS")?,
            )),
            None => Either::Left(plain),
        };
        let mut connection = Connection { stream, versions: Vec::new(), calls: 0 };
        connection.versions = connection.exchange(&ApiVersionsRequest::default(), 0).await?.api_keys;
        if let Some((mechanism, login)) = &self.sasl {
            connection.log_in(*mechanism, login).await.context("SASL")?;
        }
        Ok(connection)
    }
}

fn connector(settings: &BrokerSettings) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    let wrong = |error| Error::new(Kind::Config, format!("[brokers]: {error}"));
    roots.add_parsable_certificates(
        settings.ca.as_deref().map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), Tls::certificates)?,
    );
    let builder =
        ClientConfig::builder_with_provider(Arc::new(default_provider())).with_safe_default_protocol_versions();
    let builder = builder.map_err(wrong)?.with_root_certificates(roots);
    let config = match &settings.identity {
        Some((chain, key)) => {
            builder.with_client_auth_cert(Tls::certificates(chain)?, Tls::private_key(key.text())?).map_err(wrong)?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

impl Connection {
    pub async fn call<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        if !self
            .versions
            .iter()
            .any(|api| api.api_key == R::KEY && (api.min_version..=api.max_version).contains(&version))
        {
            bail!(
                Refused,
                "it lacks version {version} of Kafka's call {}; the mirror needs Kafka 3.1 or later",
                R::KEY
            );
        }
        self.exchange(request, version).await
    }

    async fn exchange<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        self.calls = self.calls.wrapping_add(1);
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let header = header.with_correlation_id(self.calls).with_client_id(Some("coldlog-mirror".into()));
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
        let size = self.stream.read_u32().await.map_err(garbled)? as usize;
        if size > MAX_REPLY_BYTES {
            return Err(garbled("its reply is too large"));
        }
        let mut reply = vec![0; size];
        self.stream.read_exact(&mut reply).await?;
        let mut reply = Bytes::from(reply);
        if ResponseHeader::decode(&mut reply, R::Response::header_version(version)).map_err(garbled)?.correlation_id
            != self.calls
        {
            return Err(garbled("its reply is to another request"));
        }
        R::Response::decode(&mut reply, version).map_err(garbled)
    }

    async fn log_in(&mut self, mechanism: Mechanism, login: &Login) -> Result<()> {
        let offer = self.call(&SaslHandshakeRequest::default().with_mechanism(mechanism.name().into()), 1).await?;
        if offer.error_code != 0 {
            let offered: Vec<&str> = offer.mechanisms.iter().map(|name| name.as_str()).collect();
            bail!(Denied, "it does not take {}; it offers {offered:?}", mechanism.name());
        }
        let Mechanism::Scram(hash) = mechanism else {
            return self.authenticate(format!("\0{}\0{}", login.user, login.password.text())).await.map(drop);
        };
        let greeting = Greeting::new(hash, &login.user);
        let password = login.password.clone();
        let challenge = self.authenticate(greeting.message()).await?;
        let (answer, expected) = blocking(move || greeting.answer(&challenge, password.text())).await?;
        if self.authenticate(answer).await? != expected {
            bail!(Denied, "it did not prove that it knows the password");
        }
        Ok(())
    }

    async fn authenticate(&mut self, message: String) -> Result<Bytes> {
        let reply = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 1).await?;
        if reply.error_code != 0 {
            bail!(Denied, "{}", reply.error_message.as_deref().unwrap_or("the login is refused"));
        }
        Ok(reply.auth_bytes)
    }
}
