//! The location of an HDFS store, and the settings to reach it.

use std::{fmt, path::PathBuf};

use coldlog_common::error::{Result, bail};
use url::Url;

/// The location of an HDFS store, and the settings to reach it. It displays as the store's URL.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HdfsSettings {
    /// The NameNode's `HOST:PORT`, or the name of a nameservice.
    pub(crate) authority: String,
    /// The store's root directory. It begins and ends with `/`.
    pub(crate) root: String,
    /// The directory with `core-site.xml` and `hdfs-site.xml`. The default is `HADOOP_CONF_DIR`.
    pub conf_dir: Option<PathBuf>,
    /// The user name for a cluster without Kerberos.
    pub user: Option<String>,
    /// The Kerberos principal to log in as.
    pub principal: Option<String>,
    /// The path of the principal's keytab.
    pub keytab: Option<PathBuf>,
}

impl HdfsSettings {
    /// Validates the parts of an `hdfs://` URL. `prefix` is empty or ends in `/`. As in Hadoop's own paths, `%` is not
    /// an escape character.
    pub(crate) fn parse(authority: &str, prefix: &str) -> Result<Self> {
        if authority.contains('@') {
            bail!(Config, "an hdfs:// URL must not have a user; set `user` or `kerberos_principal` for the store");
        }
        let url = Url::parse(&format!("hdfs://{authority}"));
        if authority.ends_with(':') || authority.contains(['?', '#']) || !url.is_ok_and(|url| url.has_host()) {
            bail!(
                Config,
                "{authority:?} is not a NameNode address; write hdfs://HOST:PORT/PATH or hdfs://NAMESERVICE/PATH"
            );
        }
        if let Some(part) = prefix.split('/').find(|part| part.contains(':') || [".", "..", ".snapshot"].contains(part))
        {
            bail!(Config, "HDFS does not allow a directory named {part:?}");
        }
        Ok(Self { authority: authority.into(), root: format!("/{prefix}"), ..Self::default() })
    }

    /// Copies every setting from `other` except the NameNode and the root directory.
    pub fn copy_access_settings(&mut self, other: &Self) {
        *self = Self { authority: self.authority.clone(), root: self.root.clone(), ..other.clone() };
    }

    /// Returns the authority if it has no port, and so names a nameservice.
    pub(crate) fn nameservice(&self) -> Option<&str> {
        let has_port = self.authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        (!has_port).then_some(&self.authority)
    }
}

impl fmt::Display for HdfsSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hdfs://{}{}", self.authority, self.root.trim_end_matches('/'))
    }
}
