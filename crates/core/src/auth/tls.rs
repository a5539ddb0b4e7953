//! The server side of TLS, with optional client certificates, for every protocol.

use std::{fmt, sync::Arc};

use coldlog_common::error::{Error, Kind, Result, bail};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
        server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
    },
    server::TlsStream,
};
use webpki::EndEntityCert;

type Certificates = Vec<CertificateDer<'static>>;

/// A server's certificate and key, and the issuers that it trusts for client certificates.
#[derive(Clone)]
pub struct Tls {
    chain: Certificates,
    client_ca: Certificates,
    verifier: Arc<dyn ClientCertVerifier>,
    server: ServerConfig,
}

/// The certificate that a client presented in a successful handshake.
pub struct PeerCertificate {
    /// The certificate's URIs, and its DNS names in lower case. They are compared literally, so a wildcard matches no
    /// other name.
    pub names: Vec<String>,
    chain: Certificates,
    handshake_time: UnixTime,
    last_check: Mutex<TrustCheck>,
}

/// The result of verifying a client's certificate against one set of issuers.
struct TrustCheck {
    issuers: Certificates,
    is_trusted: bool,
}

/// The private key is not compared, because it cannot change unless the certificate does.
impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.chain == other.chain && self.client_ca == other.client_ca
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tls")
    }
}

impl Tls {
    /// Parses one or more PEM certificates. The parser's errors are dropped, because they quote the file, which may
    /// hold a key.
    pub fn certificates(pem: &str) -> Result<Certificates> {
        match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => bail!(Config, "it should hold certificates in PEM, each starting with -----BEGIN CERTIFICATE-----"),
        }
    }

    /// Parses an unencrypted PEM private key.
    pub fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(pem.as_bytes())
            .map_err(|_| Error::new(Kind::Config, "it should hold a private key in PEM, with no passphrase"))
    }

    /// Builds the server's settings. If `client_ca` is empty, clients are not asked for a certificate.
    pub fn new(chain: Certificates, key: PrivateKeyDer<'static>, client_ca: Certificates) -> Result<Self> {
        let bad_ca = |error: &dyn fmt::Display| Error::new(Kind::Config, format!("client_ca cannot be used: {error}"));
        let provider = Arc::new(default_provider());
        let mut roots = RootCertStore::empty();
        client_ca.iter().try_for_each(|issuer| roots.add(issuer.clone())).map_err(|error| bad_ca(&error))?;
        let verifier = if roots.is_empty() {
            WebPkiClientVerifier::no_client_auth()
        } else {
            // Health checks and clients with a token send no certificate.
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            builder.allow_unauthenticated().build().map_err(|error| bad_ca(&error))?
        };
        let server =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().and_then(|builder| {
                builder.with_client_cert_verifier(verifier.clone()).with_single_cert(chain.clone(), key)
            });
        let mut server = match server {
            Ok(server) => server,
            Err(rustls::Error::InconsistentKeys(_)) => {
                bail!(Config, "private_key is not the key of the first certificate in `certificate`")
            }
            Err(error) => bail!(Config, "certificate and private_key cannot be used: {error}"),
        };
        // A resumed session would skip the check of a certificate that has since expired.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { chain, client_ca, verifier, server })
    }

    /// Returns true if clients can authenticate with a certificate.
    pub fn has_client_ca(&self) -> bool {
        !self.client_ca.is_empty()
    }

    /// Performs the handshake, offering `protocols` through ALPN, and returns the stream and the client's certificate.
    /// The caller must set a timeout.
    pub async fn accept(
        &self,
        stream: TcpStream,
        protocols: &[&[u8]],
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<PeerCertificate>)> {
        let mut server = self.server.clone();
        server.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        let stream = TlsAcceptor::from(Arc::new(server)).accept(stream).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| {
            let leaf = EndEntityCert::try_from(chain.first()?).ok()?;
            let hosts = leaf.valid_dns_names().map(str::to_ascii_lowercase);
            Some(PeerCertificate {
                names: hosts.chain(leaf.valid_uri_names().map(String::from)).collect(),
                chain: chain.to_vec(),
                handshake_time: UnixTime::now(),
                last_check: Mutex::new(TrustCheck { issuers: self.client_ca.clone(), is_trusted: true }),
            })
        });
        Ok((stream, certificate))
    }

    /// Returns true if these settings trust the client's certificate. A reload may have changed the trusted issuers
    /// since the handshake. The certificate is then verified again, as of the time of the handshake.
    pub(super) fn trusts(&self, certificate: &PeerCertificate) -> bool {
        let mut last_check = certificate.last_check.lock();
        if last_check.issuers != self.client_ca {
            let is_trusted = self.has_client_ca()
                && certificate.chain.split_first().is_some_and(|(leaf, issuers)| {
                    self.verifier.verify_client_cert(leaf, issuers, certificate.handshake_time).is_ok()
                });
            *last_check = TrustCheck { issuers: self.client_ca.clone(), is_trusted };
        }
        last_check.is_trusted
    }

    #[cfg(test)]
    pub(super) fn example() -> Self {
        let generated = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = Self::private_key(&generated.signing_key.serialize_pem()).unwrap();
        Self::new(vec![generated.cert.der().clone()], key, Vec::new()).unwrap()
    }
}
