//! Authenticates and authorizes the clients of TCP listeners, for every protocol. See docs/guides/security.md.

mod connections;
pub mod scram;
mod tls;

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest};
use coldlog_common::error::{Result, bail};
pub use connections::{ConnectionLimiter, ConnectionSlot};
pub use tls::{PeerCertificate, Tls};
use tokio::net::TcpListener;
use zeroize::Zeroizing;

use crate::policy::Pattern;

/// A client's permissions. Each role includes the permissions of the roles before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The client may use the replay endpoint.
    Replay,
    /// The client may also make the gRPC calls that only read.
    Read,
    /// The client may also upload and delete, as a broker does.
    Broker,
    /// The client may also make the operators' calls.
    Admin,
}

impl Role {
    /// Every role, from the least to the most privileged.
    pub const ALL: [Self; 4] = [Self::Replay, Self::Read, Self::Broker, Self::Admin];

    /// Returns the role's name in the configuration file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Read => "read",
            Self::Broker => "broker",
            Self::Admin => "admin",
        }
    }
}

/// A client's secret. It is compared in constant time, and `Debug` does not print it.
#[derive(Clone)]
pub struct Token {
    /// The token's SHA-256 digest. Comparisons use the digest, so that their timing does not reveal the token's length.
    digest: digest::Digest,
    /// The token itself, which SCRAM needs.
    secret: Zeroizing<Vec<u8>>,
}

impl Token {
    /// Creates a token from its secret bytes.
    pub fn new(secret: &[u8]) -> Self {
        Self { digest: digest::digest(&digest::SHA256, secret), secret: Zeroizing::new(secret.to_vec()) }
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(self.digest.as_ref(), other.digest.as_ref()).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

/// The means by which a client proves its identity.
#[derive(Clone, Debug, PartialEq)]
pub enum Credential {
    /// A secret that the client sends, or uses as its SCRAM password.
    Token(Token),
    /// A subject alternative name in the client's certificate: a URI, or a DNS name in lower case.
    CertificateName(String),
}

/// One `[clients.NAME]` section of the configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    /// The client's permissions.
    pub role: Role,
    /// The client's proof of identity.
    pub credential: Credential,
    /// The topics that the client may use.
    pub topics: AllowList,
    /// The consumer groups that the client may use.
    pub groups: AllowList,
}

/// The patterns of the names that a client may use. `None` allows every name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllowList(pub Option<Vec<Pattern>>);

impl AllowList {
    /// Returns true if the name is allowed.
    pub fn includes(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(name)))
    }
}

/// The TLS settings and the clients of the TCP listeners.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccessConfig {
    /// The server's TLS settings, or `None` for plaintext connections.
    pub tls: Option<Tls>,
    /// The clients, by name. If there are none, anyone who can connect may do everything.
    pub clients: BTreeMap<String, Client>,
}

impl AccessConfig {
    /// Returns the name and the role of the client that has these credentials.
    ///
    /// A token takes precedence over a certificate. If a certificate matches several clients, the most privileged one
    /// is chosen.
    pub fn identify(&self, token: Option<&Token>, certificate: Option<&PeerCertificate>) -> Result<(&str, Role)> {
        let find = |matches: &dyn Fn(&Credential) -> bool| {
            let clients = self.clients.iter().filter(|(_, client)| matches(&client.credential));
            clients.map(|(name, client)| (name.as_str(), client.role)).max_by_key(|(_, role)| *role)
        };
        let found = match (token, certificate) {
            (Some(token), _) => find(&|known| matches!(known, Credential::Token(known) if known == token)),
            (None, Some(certificate)) if self.tls.as_ref().is_some_and(|tls| tls.trusts(certificate)) => {
                find(&|known| matches!(known, Credential::CertificateName(name) if certificate.names.contains(name)))
            }
            (None, Some(_)) => bail!(Denied, "the certificate's issuer is no longer in tls.client_ca"),
            (None, None) => bail!(Denied, "send a token, or a certificate from an issuer in tls.client_ca"),
        };
        match (found, certificate) {
            (Some(client), _) => Ok(client),
            (None, Some(PeerCertificate { names, .. })) if token.is_none() => {
                let names = &names[..names.len().min(4)];
                bail!(Denied, "no client's certificate_name is among the certificate's alternative names, {names:?}")
            }
            (None, _) => bail!(Denied, "no client has this token"),
        }
    }

    /// Refuses a non-loopback address unless both TLS and clients are configured. With `insecure`, it only warns.
    fn check_exposure(&self, addresses: &[SocketAddr], insecure: bool) -> Result<()> {
        let Some(address) = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback()) else {
            return Ok(());
        };
        let (missing, danger) = match (&self.tls, self.clients.is_empty()) {
            (Some(_), false) => return Ok(()),
            (Some(_), true) => ("[clients.NAME]", "use the archive without authentication"),
            (None, true) => ("[tls] and [clients.NAME]", "use the archive without authentication"),
            (None, false) => ("[tls]", "see records and tokens in transit"),
        };
        let risk = format!("{} is not loopback, so others on the network could {danger}", address.ip());
        if !insecure {
            bail!(Config, "{risk}; add {missing} to the configuration, or pass --insecure");
        }
        tracing::warn!("{risk}");
        Ok(())
    }

    /// Binds a TCP listener. A non-loopback address needs both TLS and clients, or `insecure`.
    pub async fn bind(&self, address: &str, insecure: bool) -> Result<TcpListener> {
        // The name is resolved only once, so that the checked addresses are also the bound ones.
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host(address).await?.collect();
        self.check_exposure(&addresses, insecure)?;
        Ok(TcpListener::bind(&addresses[..]).await?)
    }

    /// Checks that a reload turns off neither TLS nor authentication.
    ///
    /// The check also applies to a loopback listener. With no clients configured, anyone may do everything, so removing
    /// the last client would give it every permission instead of locking it out.
    pub fn check_replacement(&self, new: &Self) -> Result<()> {
        if self.tls.is_some() && new.tls.is_none() {
            bail!(Config, "removing [tls] requires a restart");
        }
        if !self.clients.is_empty() && new.clients.is_empty() {
            bail!(
                Config,
                "removing the last client would turn off authentication; to lock that client out, change its credential"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(tls: bool, clients: bool) -> AccessConfig {
        let credential = Credential::Token(Token::new(b"secret"));
        let all = AllowList::default();
        let client = Client { role: Role::Read, credential, topics: all.clone(), groups: all };
        AccessConfig {
            tls: tls.then(Tls::example),
            clients: clients.then(|| ("a".into(), client)).into_iter().collect(),
        }
    }

    #[test]
    fn a_non_loopback_address_needs_tls_and_clients_or_insecure() {
        let parse = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect::<Vec<SocketAddr>>();
        for (tls, clients) in [(false, false), (true, false), (false, true), (true, true)] {
            let access = access(tls, clients);
            access.check_exposure(&parse(&["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"]), false).unwrap();
            for exposed in [parse(&["0.0.0.0:1"]), parse(&["[::]:1"]), parse(&["127.0.0.1:1", "192.0.2.1:1"])] {
                assert_eq!(access.check_exposure(&exposed, false).is_ok(), tls && clients, "{exposed:?}");
                access.check_exposure(&exposed, true).unwrap();
            }
        }
    }

    #[test]
    fn a_reload_may_add_but_not_remove_tls_and_clients() {
        access(false, false).check_replacement(&access(true, true)).unwrap();
        access(true, true).check_replacement(&access(true, true)).unwrap();
        access(true, true).check_replacement(&access(false, true)).unwrap_err();
        access(true, true).check_replacement(&access(true, false)).unwrap_err();
    }
}
