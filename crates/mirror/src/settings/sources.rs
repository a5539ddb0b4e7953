//! The settings of one `[[sources]]` section, which locates a database and its Debezium connector.

use coldlog_common::error::{Result, bail};
use coldlog_kafka_client::Login;
use url::Url;

const DEFAULT_PORT: u16 = 5432;

/// One `[[sources]]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceSettings {
    /// Debezium's `topic.prefix`.
    pub prefix: String,
    /// The connection to PostgreSQL.
    pub database: DatabaseSettings,
    /// The connection to Kafka Connect.
    pub connect: ConnectSettings,
}

/// The settings for connecting to a source database.
#[derive(Clone, Debug, PartialEq)]
pub struct DatabaseSettings {
    /// The host, port and name of the database.
    pub address: DatabaseAddress,
    /// The user name and password.
    pub login: Login,
    /// True if the connection uses TLS.
    pub tls: bool,
    /// The CA certificates that verify the server.
    pub ca: Option<String>,
}

/// The location of a PostgreSQL database.
#[derive(Clone, Debug, PartialEq)]
pub struct DatabaseAddress {
    /// The host name or IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
    /// The name of the database.
    pub name: String,
}

/// The settings for connecting to Kafka Connect's REST API.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectSettings {
    /// The URL of the API.
    pub url: Url,
    /// The credentials for basic authentication.
    pub login: Option<Login>,
    /// The CA certificates that verify the server.
    pub ca: Option<String>,
}

impl DatabaseAddress {
    /// Parses `postgresql://HOST[:PORT]/DATABASE`. An error does not quote the text, which may contain a password.
    pub fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgresql" | "postgres"));
        if text.contains(['@', '?', '#']) {
            bail!(Config, "it should have no query or credentials; set credentials_file, tls and ca_file");
        }
        let parts = url.as_ref().and_then(|url| Some((url, url.host_str()?, url.path().strip_prefix('/')?)));
        let Some((url, host, path)) = parts.filter(|(_, host, path)| !host.is_empty() && !path.is_empty()) else {
            bail!(Config, "it should be postgresql://HOST[:PORT]/DATABASE");
        };
        // The form decoder is used only to decode `%XX`, so escape the three characters that it treats as syntax.
        let escaped = path.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
        let name = url::form_urlencoded::parse(escaped.as_bytes()).map(|(name, _)| name).collect();
        Ok(Self { host: host.trim_matches(['[', ']']).into(), port: url.port().unwrap_or(DEFAULT_PORT), name })
    }
}

impl std::fmt::Display for DatabaseAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the database {} at {}:{}", self.name, self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_a_host_and_a_name_and_no_secret() {
        let address = DatabaseAddress::parse("postgres://[::1]/a+b%20%C3%B1").unwrap();
        assert_eq!(address, DatabaseAddress { host: "::1".into(), port: 5432, name: "a+b ñ".into() });
        for text in ["postgresql://u:hush@db/bank", "postgresql://db/bank?password=hush", "postgresql://db/", "hush"] {
            assert!(!DatabaseAddress::parse(text).unwrap_err().to_string().contains("hush"));
        }
    }
}
