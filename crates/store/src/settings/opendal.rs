//! The location and credentials of a store that is reached through opendal.

use std::fmt;

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
};

/// A service that coldlog reaches through opendal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OpendalService {
    /// HDFS through its REST API.
    WebHdfs {
        /// True for `swebhdfs://`.
        uses_tls: bool,
    },
    /// Alibaba Cloud OSS.
    Oss,
    /// Tencent Cloud COS.
    Cos,
    /// Huawei Cloud OBS.
    Obs,
    /// OpenStack Swift.
    Swift,
}

/// The root of a store that is reached through opendal.
#[derive(Clone, Debug, PartialEq)]
pub struct OpendalLocation {
    /// The kind of server.
    pub service: OpendalService,
    /// The bucket or container or, for WebHDFS, the NameNode's `HOST:PORT`.
    pub authority: String,
    /// The prefix of every key. It is empty or ends in `/`.
    pub prefix: String,
    /// The user name for WebHDFS.
    pub user: Option<String>,
}

const SCHEMES: [(&str, OpendalService); 6] = [
    ("webhdfs", OpendalService::WebHdfs { uses_tls: false }),
    ("swebhdfs", OpendalService::WebHdfs { uses_tls: true }),
    ("oss", OpendalService::Oss),
    ("cos", OpendalService::Cos),
    ("obs", OpendalService::Obs),
    ("swift", OpendalService::Swift),
];

impl OpendalService {
    pub(super) fn of_scheme(scheme: &str) -> Option<Self> {
        SCHEMES.iter().find(|(name, _)| *name == scheme).map(|(_, service)| *service)
    }

    /// Returns true for WebHDFS.
    pub fn is_webhdfs(self) -> bool {
        matches!(self, Self::WebHdfs { .. })
    }

    /// Returns the keys that a credentials file must have, and those that it may have. They are opendal's option names.
    fn credential_keys(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::WebHdfs { .. } => (&["delegation"], &[]),
            Self::Oss => (&["access_key_id", "access_key_secret"], &["security_token"]),
            Self::Cos => (&["secret_id", "secret_key"], &["security_token"]),
            Self::Obs => (&["access_key_id", "secret_access_key"], &[]),
            Self::Swift => (&["token"], &[]),
        }
    }

    /// Parses the `KEY = VALUE` lines of a credentials file. No error quotes the file.
    pub(crate) fn parse_credentials(self, text: &str) -> Result<Vec<(&'static str, String)>> {
        let (required, optional) = self.credential_keys();
        let mut found = Vec::new();
        for (line, number) in
            text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        {
            let (name, value) = line.split_once('=').unwrap_or_default();
            let value = value.split(" #").next().and_then(|value| value.split(" ;").next()).unwrap_or_default();
            let value = value.trim().trim_matches(['"', '\'']);
            let Some(key) = required.iter().chain(optional).find(|key| key.eq_ignore_ascii_case(name.trim())) else {
                bail!(
                    Config,
                    "line {number} should be KEY = VALUE, with one of the keys {}",
                    [required, optional].concat().join(", ")
                );
            };
            if value.is_empty() || !value.bytes().all(|byte| byte.is_ascii_graphic()) {
                bail!(Config, "{key} is empty, or has a character that is not printable ASCII");
            }
            found.push((*key, value.to_owned()));
        }
        if !required.iter().all(|key| found.iter().any(|(name, _)| name == key)) {
            bail!(Config, "the file needs {}", required.join(" and "));
        }
        Ok(found)
    }
}

impl OpendalLocation {
    pub(super) fn parse(service: OpendalService, authority: &str, prefix: String) -> Result<Self> {
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if service.is_webhdfs() {
            // opendal does not ask the server whether the file system's own root exists.
            if authority.parse::<HostPort>().is_err() || prefix.is_empty() {
                bail!(Config, "write the NameNode's HTTP address and a directory, as in webhdfs://HOST:9870/PATH");
            }
        } else if authority.is_empty() || !authority.bytes().all(is_name) {
            bail!(Config, "a store's URL must name only a bucket and a prefix; set `endpoint` to the server's address");
        }
        Ok(Self { service, authority: authority.into(), prefix, user: None })
    }
}

impl fmt::Display for OpendalLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = SCHEMES.iter().find(|(_, service)| *service == self.service).map_or("", |(name, _)| name);
        f.write_str(format!("{scheme}://{}/{}", self.authority, self.prefix).trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Location;

    #[test]
    fn a_url_is_shown_as_it_was_written_and_mistakes_are_named() {
        for url in ["oss://logs/a/b", "cos://logs-125", "obs://logs", "swift://logs/a", "swebhdfs://nn:9871/a"] {
            let Ok(Location::Opendal(location)) = Location::parse(url) else { panic!("{url}") };
            assert_eq!(location.to_string(), url);
        }
        for (url, words) in
            [("webhdfs://nn/a", "HOST:9870"), ("oss://host:80/a", "`endpoint`"), ("redis://a/b", "durable")]
        {
            assert!(Location::parse(url).unwrap_err().to_string().contains(words), "{url}");
        }
    }

    #[test]
    fn credentials_need_the_services_keys_and_are_never_quoted() {
        let parse = |text| OpendalService::Cos.parse_credentials(text);
        let expected = [("secret_id", "id".to_owned()), ("secret_key", "a=b".to_owned())];
        assert_eq!(parse("# prod\r\nSECRET_ID=id  # new\r\n\r\nsecret_key = \"a=b\"").unwrap(), expected);
        for text in ["hunter2", "secret_id = hunter2", "secret_id = a\nsecret_key = hunter2\nhunter2 = 1"] {
            assert!(!parse(text).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
