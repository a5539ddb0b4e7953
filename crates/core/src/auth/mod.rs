//! Who may call over TCP, whatever the protocol. docs/security.md is its reference.

mod connections;
pub mod scram;
mod throttled_log;
mod tls;

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest};
use coldlog_common::error::{Result, bail};
pub use connections::{Connections, Seat};
pub use throttled_log::{complain, log_data_loss};
pub use tls::{PeerCertificate, Tls};
use tokio::net::TcpListener;
use zeroize::Zeroizing;

use crate::policy::Pattern;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Replay,
    Read,
    Broker,
    Admin,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Replay, Self::Read, Self::Broker, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Read => "read",
            Self::Broker => "broker",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone)]
pub struct Token {
    /// What is compared, so that the time taken does not tell a token's length either.
    digest: digest::Digest,
    /// For SCRAM.
    secret: Zeroizing<Vec<u8>>,
}

impl Token {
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

#[derive(Clone, Debug, PartialEq)]
pub enum Credential {
    Token(Token),
    /// A URI, or a DNS name in lower case.
    CertificateName(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub role: Role,
    pub credential: Credential,
    pub topics: Allowed,
    pub groups: Allowed,
}

/// With no list, all names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allowed(pub Option<Vec<Pattern>>);

impl Allowed {
    pub fn includes(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(name)))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub tls: Option<Tls>,
    /// With none, whoever can connect may do everything.
    pub clients: BTreeMap<String, Client>,
}

impl Access {
    /// A token decides if there is one. A certificate that names several clients is the one that may do most.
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

    /// Refuses to listen beyond this machine without both TLS and clients, unless the operator insists.
    fn check_exposure(&self, addresses: &[SocketAddr], insecure: bool) -> Result<()> {
        let Some(address) = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback()) else {
            return Ok(());
        };
        let (missing, danger) = match (&self.tls, self.clients.is_empty()) {
            (Some(_), false) => return Ok(()),
            (Some(_), true) => ("[clients.NAME]", "use the archive as they please"),
            (None, true) => ("[tls] and [clients.NAME]", "use the archive as they please"),
            (None, false) => ("[tls]", "see records and tokens in transit"),
        };
        let risk = format!("{} is not loopback, so others on the network could {danger}", address.ip());
        if !insecure {
            bail!(Config, "{risk}; add {missing} to the configuration, or pass --insecure");
        }
        tracing::warn!("{risk}");
        Ok(())
    }

    /// Gives a TCP listener, if `check_exposure` allows one there.
    pub async fn bind(&self, address: &str, insecure: bool) -> Result<TcpListener> {
        // Resolved once, so that what is checked is what is bound.
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host(address).await?.collect();
        self.check_exposure(&addresses, insecure)?;
        Ok(TcpListener::bind(&addresses[..]).await?)
    }

    /// A reload never opens a TCP listener up. That holds on loopback too, where removing the last client would
    /// otherwise let it do everything.
    pub fn check_replacement(&self, new: &Self) -> Result<()> {
        if self.tls.is_some() && new.tls.is_none() {
            bail!(Config, "removing [tls] takes a restart");
        }
        if !self.clients.is_empty() && new.clients.is_empty() {
            bail!(Config, "removing the last client would let anyone call; to shut it out, change its credential");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(tls: bool, clients: bool) -> Access {
        let credential = Credential::Token(Token::new(b"secret"));
        let all = Allowed::default();
        let client = Client { role: Role::Read, credential, topics: all.clone(), groups: all };
        Access { tls: tls.then(Tls::example), clients: clients.then(|| ("a".into(), client)).into_iter().collect() }
    }

    #[test]
    fn beyond_loopback_it_takes_tls_and_clients_or_insecure() {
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
    fn a_reload_may_tighten_and_not_loosen() {
        access(false, false).check_replacement(&access(true, true)).unwrap();
        access(true, true).check_replacement(&access(true, true)).unwrap();
        access(true, true).check_replacement(&access(false, true)).unwrap_err();
        access(true, true).check_replacement(&access(true, false)).unwrap_err();
    }
}
