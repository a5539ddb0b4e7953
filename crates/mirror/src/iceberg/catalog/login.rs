//! Provides a REST catalog's bearer token, which is either fixed or obtained by OAuth2's client credentials grant.

use std::time::Duration;

use coldlog_common::error::{Context, Kind, Result};
use parking_lot::Mutex;
use serde::Deserialize;
use url::Url;

use super::{credential_cache::CredentialCache, remedy::checked};
use crate::{
    http::{Headers, Http, escape},
    settings::{CatalogSettings, Login, Secret},
};

/// The scope in the Iceberg specification, and the scope that Polaris requires instead.
const DEFAULT_SCOPES: [&str; 2] = ["catalog", "PRINCIPAL_ROLE:ALL"];
const DEFAULT_LIFETIME_SECONDS: u32 = 3600;

pub struct TokenProvider {
    settings: CatalogSettings,
    url: String,
    http: Http,
    cache: CredentialCache<Secret>,
    scope: Mutex<String>,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    expires_in: Option<u32>,
}

impl TokenProvider {
    pub fn new(catalog: &Url, settings: &CatalogSettings, http: &Http) -> Self {
        let default_endpoint = format!("{}/v1/oauth/tokens", catalog.as_str().trim_end_matches('/'));
        let mut http = http.clone();
        // Polaris needs its realm header in token requests too, but the catalog's headers must not go to another
        // server.
        if settings.oauth_url.as_ref().is_some_and(|url| url.origin() != catalog.origin()) {
            http.extra_headers.clear();
        }
        Self {
            url: settings.oauth_url.as_ref().map_or(default_endpoint, ToString::to_string),
            http,
            cache: CredentialCache::default(),
            scope: Mutex::new(settings.scope.clone().unwrap_or(DEFAULT_SCOPES[0].into())),
            settings: settings.clone(),
        }
    }

    pub fn headers(&self) -> Result<Headers> {
        Ok(self.current()?.map(|token| ("authorization", format!("Bearer {}", token.text()))).into_iter().collect())
    }

    fn current(&self) -> Result<Option<Secret>> {
        let Some(client) = &self.settings.client else { return Ok(self.settings.token.clone()) };
        let token = self.cache.get(|| self.request(client));
        token
            .map(Some)
            .context(format_args!("cannot get a token from {}", self.url))
            .map_err(|error| error.with_kind(Kind::Denied))
    }

    /// Discards the rejected token. Returns true if a new token can be requested.
    pub fn invalidate_credentials(&self) -> bool {
        self.cache.invalidate();
        self.settings.client.is_some()
    }

    /// Requests a token, and returns it with its lifetime. If no scope is configured and the server rejects one of
    /// `DEFAULT_SCOPES`, tries the other.
    fn request(&self, client: &Login) -> Result<(Secret, Duration)> {
        let ask = |scope: &str| {
            let [id, secret, scope] = [&client.user, client.password.text(), scope].map(escape);
            let form = format!("grant_type=client_credentials&client_id={id}&client_secret={secret}&scope={scope}");
            self.http.send_with_retries(
                &self.url,
                &vec![("content-type", "application/x-www-form-urlencoded".into())],
                Some(form.into()),
            )
        };
        let mut scope = self.scope.lock();
        let mut reply = ask(&scope)?;
        if self.settings.scope.is_none() && reply.document()["error"] == "invalid_scope" {
            *scope = DEFAULT_SCOPES[usize::from(*scope == DEFAULT_SCOPES[0])].into();
            reply = ask(&scope)?;
        }
        let TokenResponse { access_token, expires_in } = checked(reply)?.json()?;
        Ok((Secret::token(&access_token)?, Duration::from_secs(expires_in.unwrap_or(DEFAULT_LIFETIME_SECONDS).into())))
    }
}
