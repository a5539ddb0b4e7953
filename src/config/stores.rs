//! A `[stores.NAME]` table.

use coldlog_common::{
    error::{Result, bail},
    units,
};
use coldlog_store::{Credentials, Location, S3Settings, StoreSettings, parse_ca, parse_endpoint};

use super::{set, table::Table};

const CLOUD_KEYS: [&str; 3] = ["endpoint", "credentials_file", "ca_file"];
const S3_KEYS: [&str; 6] =
    ["region", "path_style", "checksums", "storage_class", "server_side_encryption", "kms_key_id"];

pub fn store(mut table: Table) -> Result<StoreSettings> {
    let Some(location) = table.value("url", Location::parse)? else {
        // A misspelt key is the likelier mistake.
        for key in CLOUD_KEYS.into_iter().chain(S3_KEYS).chain(["request_timeout"]) {
            table.text(key)?;
        }
        table.finish()?;
        return Err(table.error("it needs a url"));
    };
    let mut settings = StoreSettings::at(match location {
        Location::Directory(path) => Location::Directory(table.path("").join(path)),
        location => location,
    });
    set(&mut settings.request_timeout, table.value("request_timeout", units::timeout)?);
    match settings.location {
        Location::S3 { .. } | Location::Azure(_) | Location::Gcs { .. } => cloud(&mut table, &mut settings)?,
        _ => table.refuse(&CLOUD_KEYS, "only an S3, Azure or GCS store has this setting; remove it")?,
    }
    match settings.location {
        Location::S3 { .. } => (settings.region, settings.s3) = (table.text("region")?, s3(&mut table)?),
        _ => table.refuse(&S3_KEYS, "only an S3 store has this setting; remove it")?,
    }
    if let Location::Hdfs(hdfs) = &mut settings.location {
        super::hdfs::read(&mut table, hdfs)?;
    }
    table.finish()?;
    Ok(settings)
}

fn cloud(table: &mut Table, settings: &mut StoreSettings) -> Result<()> {
    let endpoint = table.value("endpoint", parse_endpoint)?;
    settings.endpoint = endpoint.as_ref().map(|url| url.as_str().trim_end_matches('/').into());
    settings.credentials = table.file("credentials_file", |text| Credentials::parse(&settings.location, text))?;
    settings.ca = table.file("ca_file", |pem| match &endpoint {
        Some(url) if url.scheme() == "http" => bail!(Config, "it has no effect unless endpoint begins with https://"),
        _ => parse_ca(pem),
    })?;
    Ok(())
}

fn s3(table: &mut Table) -> Result<S3Settings> {
    let mut settings = S3Settings {
        path_style: table.value("path_style", units::boolean)?,
        storage_class: table.value("storage_class", S3Settings::parse_storage_class)?,
        encryption: table.value("server_side_encryption", S3Settings::parse_encryption)?,
        ..S3Settings::default()
    };
    set(&mut settings.checksums, table.value("checksums", units::boolean)?);
    settings.kms_key_id = table.value("kms_key_id", |id| match id {
        _ if !settings.uses_kms() => bail!(Config, "it needs server_side_encryption = \"sse-kms\""),
        "" => bail!(Config, "it is empty; leave it out for the store's default key"),
        id => Ok(id.into()),
    })?;
    Ok(settings)
}
