//! `az://` and `abfs[s]://` URLs.

use std::fmt;

use coldlog_common::error::{Result, bail};

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub container: String,
    /// Otherwise the credentials or the environment name it.
    pub account: Option<Account>,
    /// Empty, or ends in `/`.
    pub prefix: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    /// Of its cloud, such as `core.windows.net`.
    pub suffix: String,
}

impl Address {
    pub fn parse(authority: &str, prefix: String) -> Result<Self> {
        const FORMS: &str = "write az://CONTAINER/PREFIX or abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX";
        let (container, host) = authority.split_once('@').map_or((authority, None), |(name, host)| (name, Some(host)));
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if !(3..=63).contains(&container.len()) || !container.chars().all(is_allowed) {
            bail!(Config, "a container's name has 3 to 63 of `a-z 0-9 -`; {FORMS}");
        }
        let account = host.map(|host| match host.to_ascii_lowercase().splitn(3, '.').collect::<Vec<_>>()[..] {
            [name, "dfs" | "blob", suffix] => Ok(Account { name: name.into(), suffix: suffix.into() }),
            _ => bail!(Config, "the host is not a storage account's; {FORMS}"),
        });
        Ok(Self { container: container.into(), account: account.transpose()?, prefix })
    }
}

/// Ends in `/`, so that a key can follow.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { container, prefix, .. } = self;
        match &self.account {
            Some(Account { name, suffix }) => write!(f, "abfss://{container}@{name}.dfs.{suffix}/{prefix}"),
            None => write!(f, "az://{container}/{prefix}"),
        }
    }
}
