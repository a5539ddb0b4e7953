//! Parses the `[tls]` and `[clients.NAME]` tables of the configuration file.

use std::{collections::BTreeMap, path::Path};

use coldlog_common::{
    config::{Mistake, Section, Setting, Spanned, named},
    error::{Result, bail},
    units::suggestion,
};
use serde::Deserialize;

use crate::{
    auth::{AccessConfig, AllowList, Client, Credential, Role, Tls, Token},
    policy::Pattern,
};

/// The `[tls]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsSection {
    certificate: Setting,
    private_key: Setting,
    client_ca: Setting,
}

/// A `[clients.NAME]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientSection {
    role: Setting,
    token_file: Setting,
    certificate_name: Setting,
    topics: Setting,
    groups: Setting,
}

/// Converts the `[tls]` and `[clients.NAME]` tables, and reads the files that they name relative to `directory`.
pub fn access(
    tls_table: Option<&Section<TlsSection>>,
    client_tables: &BTreeMap<Spanned<String>, Section<ClientSection>>,
    directory: &Path,
) -> Result<AccessConfig, Mistake> {
    let tls = tls_table.map(|table| tls(table, directory)).transpose()?.flatten();
    let has_client_ca = tls.as_ref().is_some_and(Tls::has_client_ca);
    let mut access = AccessConfig { tls, ..AccessConfig::default() };
    let clients = named(client_tables, |table| client(table, directory))?;
    for ((name, client), table) in clients.into_iter().zip(client_tables.values()) {
        if matches!(client.credential, Credential::CertificateName(_)) && !has_client_ca {
            return Err(Mistake::at(table, "certificate_name needs a client_ca in [tls]"));
        }
        if let Some((other, _)) = access.clients.iter().find(|(_, other)| other.credential == client.credential) {
            return Err(Mistake::at(
                table,
                format_args!("client `{other}` has the same credential; give each client its own"),
            ));
        }
        access.clients.insert(name, client);
    }
    if let Some(table) = tls_table.filter(|_| has_client_ca && access.clients.is_empty()) {
        return Err(Mistake::at(
            table,
            "client_ca alone does not restrict access; add a [clients.NAME] with a certificate_name",
        ));
    }
    Ok(access)
}

fn tls(table: &Section<TlsSection>, directory: &Path) -> Result<Option<Tls>, Mistake> {
    let section = table.get_ref();
    let chain = section.certificate.parse_file(directory, Tls::certificates)?;
    let key = section.private_key.parse_file(directory, Tls::private_key)?;
    let client_ca = section.client_ca.parse_file(directory, Tls::certificates)?;
    match (chain, key, client_ca) {
        (None, None, None) => Ok(None),
        (Some(chain), Some(key), client_ca) => {
            Tls::new(chain, key, client_ca.unwrap_or_default()).map(Some).map_err(|error| Mistake::at(table, error))
        }
        _ => Err(Mistake::at(table, "the table needs a certificate and a private_key")),
    }
}

fn client(table: &Section<ClientSection>, directory: &Path) -> Result<Client, Mistake> {
    let section = table.get_ref();
    let role = section.role.parse(role)?;
    let token = section.token_file.parse_file(directory, token)?;
    let name = section.certificate_name.parse(certificate_name)?;
    if role.is_some_and(|role| role != Role::Replay) {
        Setting::require_absent(
            &[&section.topics, &section.groups],
            "only the replay endpoint enforces this setting, so it needs role = \"replay\"",
        )?;
    }
    let topics = AllowList(section.topics.parse_list(Pattern::new)?);
    let groups = AllowList(section.groups.parse_list(Pattern::new)?);
    let role = role
        .ok_or_else(|| Mistake::at(table, "the table needs a role: \"replay\", \"read\", \"broker\" or \"admin\""))?;
    match (token, name) {
        (Some(credential), None) | (None, Some(credential)) => Ok(Client { role, credential, topics, groups }),
        _ => Err(Mistake::at(table, "the table needs a token_file or a certificate_name, and not both")),
    }
}

fn role(text: &str) -> Result<Role> {
    match Role::ALL.into_iter().find(|role| role.name().eq_ignore_ascii_case(text)) {
        Some(role) => Ok(role),
        None => bail!(Config, "{text:?} is not a role; {}", suggestion(text, Role::ALL.map(Role::name))),
    }
}

fn token(text: &str) -> Result<Credential> {
    if !(16..=4096).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(
            Config,
            "the file must hold 16 to 4096 ASCII characters with no spaces, as `openssl rand -hex 32` prints"
        );
    }
    Ok(Credential::Token(Token::new(text.as_bytes())))
}

fn certificate_name(text: &str) -> Result<Credential> {
    let is_host = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte));
    if text.is_empty() || text.parse::<std::net::IpAddr>().is_ok() || !(is_host || text.contains(':')) {
        bail!(Config, "{text:?} must be a DNS name or a URI from the certificate's subject alternative names");
    }
    Ok(Credential::CertificateName(if is_host { text.to_ascii_lowercase() } else { text.into() }))
}
