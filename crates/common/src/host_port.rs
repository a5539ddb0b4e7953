//! The address of a server, as `HOST:PORT`.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, bail};

/// The address of a server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    /// The host name in lowercase, or an IP address. An IPv6 address has no brackets here.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_name = !host.is_empty() && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
        match port.parse() {
            Ok(port) if is_name || bare.is_some() => Ok(Self { host: bare.unwrap_or(host).to_ascii_lowercase(), port }),
            _ => bail!(Config, "the address must be HOST:PORT, such as 127.0.0.1:9192 or [::1]:9192"),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for (text, host) in [("Replay-0.x:1", "replay-0.x"), ("[::1]:1", "::1"), (" 10.0.0.1:1", "10.0.0.1")] {
            let parsed: HostPort = text.parse().unwrap();
            assert_eq!((&*parsed.host, parsed.to_string()), (host, text.trim().to_lowercase()));
        }
        for text in ["a", ":1", "a:", "a:65536", "::1:1", "PLAINTEXT://a:1"] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
