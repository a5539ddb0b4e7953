//! The mirror's `[catalog]`.

use super::table::Table;
use crate::{
    error::Result,
    mirror::settings::{CatalogSettings, CatalogUrl, Login, Secret},
    store::{parse_ca, parse_endpoint},
    units,
};

pub fn settings(mut table: Table) -> Result<CatalogSettings> {
    let folder = table.path("");
    let settings = CatalogSettings {
        url: table.value("url", |text| CatalogUrl::parse(text, &folder))?,
        warehouse: table.text("warehouse")?,
        client: table.file("credentials_file", Login::parse)?,
        token: table.file("token_file", Secret::token)?,
        oauth_url: table.value("oauth_url", parse_endpoint)?,
        scope: table.text("scope")?,
        ca: table.file("ca_file", parse_ca)?,
        vended_credentials: table.value("vended_credentials", units::boolean)?,
    };
    table.finish()?;
    if settings.client.is_some() && settings.token.is_some() {
        return Err(table.error("give it a credentials_file or a token_file, and not both"));
    }
    Ok(settings)
}
