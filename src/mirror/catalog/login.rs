//! A REST catalog's bearer token: a fixed one, or one from OAuth2's client credentials grant.

use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;

use crate::{
    error::{About, Kind, Result},
    mirror::{
        http::{Http, escape},
        lease::Lease,
        settings::{CatalogSettings, Login, Secret},
    },
};

/// The specification's, and the one that Polaris asks for instead.
const USUAL_SCOPES: [&str; 2] = ["catalog", "PRINCIPAL_ROLE:ALL"];
const USUAL_LIFETIME_SECONDS: u32 = 3600;

pub struct Tokens {
    settings: CatalogSettings,
    url: String,
    lease: Lease<Secret>,
    scope: Mutex<String>,
}

#[derive(Deserialize)]
struct Grant {
    access_token: String,
    expires_in: Option<u32>,
}

impl Tokens {
    pub fn new(catalog: &str, settings: &CatalogSettings) -> Self {
        Self {
            url: settings.oauth_url.as_ref().map_or(format!("{catalog}/v1/oauth/tokens"), ToString::to_string),
            lease: Lease::default(),
            scope: Mutex::new(settings.scope.clone().unwrap_or(USUAL_SCOPES[0].into())),
            settings: settings.clone(),
        }
    }

    pub fn current(&self, http: &Http) -> Result<Option<Secret>> {
        let Some(client) = &self.settings.client else { return Ok(self.settings.token.clone()) };
        let token = self.lease.get(|| self.request(http, client));
        token
            .map(Some)
            .about(format_args!("cannot get a token from {}", self.url))
            .map_err(|error| error.recast(Kind::Denied))
    }

    /// Whether another can be had.
    pub fn note_refusal(&self) -> bool {
        self.lease.end();
        self.settings.client.is_some()
    }

    fn request(&self, http: &Http, client: &Login) -> Result<(Secret, Duration)> {
        let ask = |scope: &str| {
            let [id, secret, scope] = [&client.user, client.password.text(), scope].map(escape);
            let form = format!("grant_type=client_credentials&client_id={id}&client_secret={secret}&scope={scope}");
            http.ask(&self.url, &vec![("content-type", "application/x-www-form-urlencoded".into())], Some(form.into()))
        };
        let mut scope = self.scope.lock();
        let mut reply = ask(&scope)?;
        if self.settings.scope.is_none() && reply.document()["error"] == "invalid_scope" {
            *scope = USUAL_SCOPES[usize::from(*scope == USUAL_SCOPES[0])].into();
            reply = ask(&scope)?;
        }
        let Grant { access_token, expires_in } = reply.json()?;
        Ok((Secret::token(&access_token)?, Duration::from_secs(expires_in.unwrap_or(USUAL_LIFETIME_SECONDS).into())))
    }
}
