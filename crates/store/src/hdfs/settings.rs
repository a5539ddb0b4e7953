//! Which HDFS, and as whom.

use std::{fmt, path::PathBuf};

use coldlog_common::error::{Result, bail};
use url::Url;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HdfsSettings {
    /// `HOST:PORT`, or a nameservice.
    pub(super) authority: String,
    /// Begins and ends in `/`.
    pub(super) root: String,
    pub conf_dir: Option<PathBuf>,
    pub user: Option<String>,
    pub principal: Option<String>,
    pub keytab: Option<PathBuf>,
}

impl HdfsSettings {
    /// The prefix is empty or ends in `/`. As in Hadoop's own paths, `%` means itself.
    pub fn at(authority: &str, prefix: &str) -> Result<Self> {
        if authority.contains('@') {
            bail!(Config, "an hdfs:// URL takes no user; set `user` or `kerberos_principal` in the store's table");
        }
        let url = Url::parse(&format!("hdfs://{authority}"));
        if authority.ends_with(':') || authority.contains(['?', '#']) || !url.is_ok_and(|url| url.has_host()) {
            bail!(Config, "{authority:?} is no NameNode; write hdfs://HOST:PORT/PATH or hdfs://NAMESERVICE/PATH");
        }
        if let Some(part) = prefix.split('/').find(|part| part.contains(':') || [".", "..", ".snapshot"].contains(part))
        {
            bail!(Config, "HDFS does not allow a folder named {part:?}");
        }
        Ok(Self { authority: authority.into(), root: format!("/{prefix}"), ..Self::default() })
    }

    pub fn reach_like(&mut self, other: &Self) {
        *self = Self { authority: self.authority.clone(), root: self.root.clone(), ..other.clone() };
    }

    pub(super) fn nameservice(&self) -> Option<&str> {
        let has_port = self.authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        (!has_port).then_some(&self.authority)
    }
}

impl fmt::Display for HdfsSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hdfs://{}{}", self.authority, self.root.trim_end_matches('/'))
    }
}
