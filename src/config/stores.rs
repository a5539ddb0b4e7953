//! A `[stores.NAME]` table.

use super::{set, table::Table, units};
use crate::{
    error::{Result, bail},
    store::{Location, StoreSettings},
};

pub fn store(mut table: Table) -> Result<StoreSettings> {
    let mut location = table.value("url", Location::parse)?;
    if let Some(Location::Hdfs(settings)) = &mut location {
        super::hdfs::read(&mut table, settings)?;
    }
    let (endpoint, region) = (table.value("endpoint", endpoint)?, table.text("region")?);
    let request_timeout = table.value("request_timeout", units::timeout)?;
    table.finish()?;
    let location = match location.ok_or_else(|| table.error("it needs a url"))? {
        Location::Directory(path) => Location::Directory(table.path("").join(path)),
        location => location,
    };
    let mut settings = StoreSettings { endpoint, region, ..StoreSettings::at(location) };
    set(&mut settings.request_timeout, request_timeout);
    Ok(settings)
}

fn endpoint(text: &str) -> Result<String> {
    match url::Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(text.trim_end_matches('/').into()),
        _ => bail!(Config, "it should begin with http:// or https://"),
    }
}
