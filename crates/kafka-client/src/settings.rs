//! The settings for connecting and logging in to brokers.

use std::fmt;

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    units::suggestion,
};
use coldlog_core::auth::scram::ScramHash;
use zeroize::Zeroizing;

/// The `[brokers]` section of the configuration file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerSettings {
    /// The brokers to ask first for the cluster's metadata.
    pub bootstrap: Vec<HostPort>,
    /// Whether connections use TLS.
    pub tls: bool,
    /// The certificate authorities to trust, in PEM. The default is the system's.
    pub ca: Option<String>,
    /// The client's certificate chain and private key, in PEM.
    pub identity: Option<(String, Secret)>,
    /// The SASL mechanism and the credentials to log in with.
    pub sasl: Option<(Mechanism, Login)>,
}

/// A SASL mechanism.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mechanism {
    /// PLAIN, which sends the password itself.
    Plain,
    /// SCRAM with the given hash function.
    Scram(ScramHash),
}

/// A user name and a password.
#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    /// The user name.
    pub user: String,
    /// The password.
    pub password: Secret,
}

/// A password, token or key. `Debug` hides it, and its memory is wiped when it is dropped.
#[derive(Clone, PartialEq)]
pub struct Secret(Zeroizing<String>);

impl Mechanism {
    const ALL: [Self; 3] = [Self::Plain, Self::Scram(ScramHash::Sha256), Self::Scram(ScramHash::Sha512)];

    /// Parses a mechanism's name, ignoring case.
    pub fn parse(text: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|mechanism| mechanism.name().eq_ignore_ascii_case(text)) {
            Some(mechanism) => Ok(mechanism),
            None => bail!(Config, "{text:?} is unknown; {}", suggestion(text, Self::ALL.into_iter().map(Self::name))),
        }
    }

    /// Returns the name that Kafka uses for the mechanism.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(ScramHash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(ScramHash::Sha512) => "SCRAM-SHA-512",
        }
    }
}

impl Login {
    /// Parses the contents of a credentials file, which has the form `NAME:SECRET`.
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once(':').filter(|_| !text.contains(char::is_control)) {
            Some((user, password)) if !password.is_empty() => {
                Ok(Self { user: user.into(), password: Secret::new(password) })
            }
            _ => bail!(Config, "the file should hold one line, NAME:SECRET"),
        }
    }
}

impl Secret {
    /// Copies the text into a new secret.
    pub fn new(text: &str) -> Self {
        Self(Zeroizing::new(text.into()))
    }

    /// Parses a bearer token, which must be valid in an HTTP header.
    pub fn token(text: &str) -> Result<Self> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(Config, "expected one token, in ASCII with no spaces");
        }
        Ok(Self::new(text))
    }

    /// Returns the secret text.
    pub fn text(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
