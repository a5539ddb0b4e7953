//! The `[tls]` and `[clients.NAME]` tables.

use coldlog_common::{
    error::{Result, bail},
    units::advice,
};
use coldlog_core::{
    auth::{Access, Allowed, Client, Credential, Role, Tls, Token},
    policy::Pattern,
};

use super::table::Table;

pub fn access(mut tls_table: Table, clients: Table) -> Result<Access> {
    let mut access = Access { tls: tls(&mut tls_table)?, ..Access::default() };
    let has_client_ca = access.tls.as_ref().is_some_and(Tls::has_client_ca);
    for (name, mut table) in clients.named_tables()? {
        let client = client(&mut table)?;
        if matches!(client.credential, Credential::CertificateName(_)) && !has_client_ca {
            return Err(table.error("certificate_name needs a client_ca in [tls]"));
        }
        if let Some((twin, _)) = access.clients.iter().find(|(_, other)| other.credential == client.credential) {
            return Err(table.error(format_args!("client `{twin}` has the same credential; give each its own")));
        }
        access.clients.insert(name, client);
    }
    if has_client_ca && access.clients.is_empty() {
        return Err(tls_table.error("client_ca alone keeps nobody out; add a [clients.NAME] with a certificate_name"));
    }
    Ok(access)
}

fn tls(table: &mut Table) -> Result<Option<Tls>> {
    let chain = table.file("certificate", Tls::certificates)?;
    let key = table.file("private_key", Tls::private_key)?;
    let client_ca = table.file("client_ca", Tls::certificates)?;
    table.finish()?;
    match (chain, key, client_ca) {
        (None, None, None) => Ok(None),
        (Some(chain), Some(key), client_ca) => {
            Tls::new(chain, key, client_ca.unwrap_or_default()).map(Some).map_err(|error| table.error(error))
        }
        _ => Err(table.error("it needs a certificate and a private_key")),
    }
}

fn client(table: &mut Table) -> Result<Client> {
    let role = table.value("role", role)?;
    let token = table.file("token_file", token)?;
    let name = table.value("certificate_name", certificate_name)?;
    if role.is_some_and(|role| role != Role::Replay) {
        table.refuse(&["topics", "groups"], "a sidecar does not enforce it, so it needs role = \"replay\"")?;
    }
    let topics = Allowed(table.list("topics", Pattern::new)?);
    let groups = Allowed(table.list("groups", Pattern::new)?);
    table.finish()?;
    let role = role.ok_or_else(|| table.error("it needs a role: \"replay\", \"read\", \"broker\" or \"admin\""))?;
    match (token, name) {
        (Some(credential), None) | (None, Some(credential)) => Ok(Client { role, credential, topics, groups }),
        _ => Err(table.error("it needs a token_file or a certificate_name, and not both")),
    }
}

fn role(text: &str) -> Result<Role> {
    match Role::ALL.into_iter().find(|role| role.name().eq_ignore_ascii_case(text)) {
        Some(role) => Ok(role),
        None => bail!(Config, "{text:?} is not a role; {}", advice(text, Role::ALL.map(Role::name))),
    }
}

fn token(text: &str) -> Result<Credential> {
    if !(16..=4096).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(Config, "it should hold 16 to 4096 ASCII characters with no spaces, as `openssl rand -hex 32` prints");
    }
    Ok(Credential::Token(Token::new(text.as_bytes())))
}

fn certificate_name(text: &str) -> Result<Credential> {
    let is_host = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte));
    if text.is_empty() || text.parse::<std::net::IpAddr>().is_ok() || !(is_host || text.contains(':')) {
        bail!(Config, "{text:?} should be a DNS name or a URI from the certificate's subject alternative names");
    }
    Ok(Credential::CertificateName(if is_host { text.to_ascii_lowercase() } else { text.into() }))
}
