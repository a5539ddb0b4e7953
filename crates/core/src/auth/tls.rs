//! The server's side of TLS, for any protocol.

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

#[derive(Clone)]
pub struct Tls {
    chain: Certificates,
    client_ca: Certificates,
    verifier: Arc<dyn ClientCertVerifier>,
    server: ServerConfig,
}

/// What a client proved in its handshake.
pub struct PeerCertificate {
    /// URIs, and DNS names in lower case. They are compared whole, so a wildcard stands for no other name.
    pub names: Vec<String>,
    chain: Certificates,
    shown_at: UnixTime,
    /// The issuers that it was last checked against, and whether it passed.
    verdict: Mutex<(Certificates, bool)>,
}

/// The key belongs to the certificate, so it cannot change alone.
impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        (&self.chain, &self.client_ca) == (&other.chain, &other.client_ca)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tls")
    }
}

impl Tls {
    // The parser's own errors quote the file, which may hold a key.
    pub fn certificates(pem: &str) -> Result<Certificates> {
        match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => bail!(Config, "it should hold certificates in PEM, each begun by -----BEGIN CERTIFICATE-----"),
        }
    }

    pub fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(pem.as_bytes())
            .map_err(|_| Error::new(Kind::Config, "it should hold a private key in PEM, with no passphrase"))
    }

    pub fn new(chain: Certificates, key: PrivateKeyDer<'static>, client_ca: Certificates) -> Result<Self> {
        let bad_ca = |error: &dyn fmt::Display| Error::new(Kind::Config, format!("client_ca cannot be used: {error}"));
        let provider = Arc::new(default_provider());
        let mut roots = RootCertStore::empty();
        client_ca.iter().try_for_each(|issuer| roots.add(issuer.clone())).map_err(|error| bad_ca(&error))?;
        let verifier = if roots.is_empty() {
            WebPkiClientVerifier::no_client_auth()
        } else {
            // Health checks and clients with a token bring no certificate.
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

    pub fn has_client_ca(&self) -> bool {
        !self.client_ca.is_empty()
    }

    /// `protocols` are offered by ALPN. The caller sets the deadline.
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
                shown_at: UnixTime::now(),
                verdict: Mutex::new((self.client_ca.clone(), true)),
            })
        });
        Ok((stream, certificate))
    }

    /// Whether the handshake would have passed under these settings, which may be newer than the connection.
    pub(super) fn trusts(&self, certificate: &PeerCertificate) -> bool {
        let mut verdict = certificate.verdict.lock();
        if verdict.0 != self.client_ca {
            let passes = self.has_client_ca()
                && certificate.chain.split_first().is_some_and(|(leaf, issuers)| {
                    self.verifier.verify_client_cert(leaf, issuers, certificate.shown_at).is_ok()
                });
            *verdict = (self.client_ca.clone(), passes);
        }
        verdict.1
    }

    #[cfg(test)]
    pub(super) fn example() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = Self::private_key(&made.signing_key.serialize_pem()).unwrap();
        Self::new(vec![made.cert.der().clone()], key, Vec::new()).unwrap()
    }
}
