//! Parses `az://`, `abfs://` and `abfss://` URLs.

use std::fmt;

use coldlog_common::error::{Result, bail};

/// The container and prefix of an Azure store.
#[derive(Clone, Debug, PartialEq)]
pub struct AzureLocation {
    /// The name of the container.
    pub container: String,
    /// The storage account, if the URL names it. Otherwise it comes from the credentials or the environment.
    pub account: Option<AzureAccount>,
    /// The prefix of every key. It is empty or ends in `/`.
    pub prefix: String,
}

/// An Azure storage account.
#[derive(Clone, Debug, PartialEq)]
pub struct AzureAccount {
    /// The name of the account.
    pub name: String,
    /// The DNS suffix of the account's cloud, such as `core.windows.net`.
    pub suffix: String,
}

impl AzureLocation {
    /// Parses an authority of the form `CONTAINER` or `CONTAINER@ACCOUNT.dfs.SUFFIX`.
    pub(crate) fn parse(authority: &str, prefix: String) -> Result<Self> {
        const FORMS: &str = "write az://CONTAINER/PREFIX or abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX";
        let (container, host) = authority.split_once('@').map_or((authority, None), |(name, host)| (name, Some(host)));
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if !(3..=63).contains(&container.len()) || !container.chars().all(is_allowed) {
            bail!(Config, "a container's name must have 3 to 63 of the characters `a-z 0-9 -`; {FORMS}");
        }
        let account = host.map(|host| match host.to_ascii_lowercase().splitn(3, '.').collect::<Vec<_>>()[..] {
            [name, "dfs" | "blob", suffix] => Ok(AzureAccount { name: name.into(), suffix: suffix.into() }),
            _ => bail!(Config, "the host does not name a storage account; {FORMS}"),
        });
        Ok(Self { container: container.into(), account: account.transpose()?, prefix })
    }
}

/// Displays the URL with a final `/`.
impl fmt::Display for AzureLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { container, prefix, .. } = self;
        match &self.account {
            Some(AzureAccount { name, suffix }) => write!(f, "abfss://{container}@{name}.dfs.{suffix}/{prefix}"),
            None => write!(f, "az://{container}/{prefix}"),
        }
    }
}
