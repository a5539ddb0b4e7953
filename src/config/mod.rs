//! The configuration file. docs/configuration.md is its reference.

mod table;
mod units;

use std::{path::Path, time::Duration};

use self::table::{Document, Table};
use crate::{
    cache::CacheSettings,
    error::{About, Kind, Result, bail},
    store::{Location, StoreSettings},
    upload::UploadSettings,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub store: StoreSettings,
    pub cache: CacheSettings,
    pub upload: UploadSettings,
}

impl Config {
    pub fn with_store(store: StoreSettings) -> Self {
        Self {
            store,
            cache: CacheSettings { memory: 256 << 20, disk: 10 << 30 },
            upload: UploadSettings { slots: 10, timeout: Duration::from_secs(15 * 60) },
        }
    }

    /// Blocks.
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).about(path.display()).map_err(|error| error.recast(Kind::Config))?;
        let Ok(text) = std::str::from_utf8(&bytes) else { bail!(Config, "{}: save it as UTF-8", path.display()) };
        Self::parse(&Document { path, text: text.trim_start_matches('\u{feff}') })
    }

    fn parse(document: &Document) -> Result<Self> {
        let mut root = document.root()?;
        let (stores, mut cache, mut upload) = (root.table("stores")?, root.table("cache")?, root.table("upload")?);
        root.finish()?;

        let no_default = stores.error("add a [stores.default] table with a url");
        let mut default = None;
        for (name, table) in stores.named_tables()? {
            if name != "default" {
                return Err(table.error("the store must be named `default`"));
            }
            default = Some(store(table, document.path.parent().unwrap_or(Path::new("")))?);
        }
        let mut config = Self::with_store(default.ok_or(no_default)?);

        set(&mut config.cache.memory, cache.value("memory", memory)?);
        set(&mut config.cache.disk, cache.value("disk", units::size)?);
        cache.finish()?;
        set(&mut config.upload.slots, upload.value("slots", |text| units::count(text, 256))?);
        set(&mut config.upload.timeout, upload.value("timeout", units::timeout)?);
        upload.finish()?;
        Ok(config)
    }
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

fn memory(text: &str) -> Result<u64> {
    match units::size(text)? {
        bytes if bytes < 4 << 20 => bail!(Config, "{text:?} is {bytes} bytes, and the least is \"4MiB\""),
        bytes => Ok(bytes),
    }
}

/// A relative path is taken from the file's own folder.
fn store(mut table: Table, folder: &Path) -> Result<StoreSettings> {
    let location = table.value("url", Location::parse)?;
    let (endpoint, region) = (table.value("endpoint", endpoint)?, table.text("region")?);
    let request_timeout = table.value("request_timeout", units::timeout)?;
    table.finish()?;
    let location = match location.ok_or_else(|| table.error("it needs a url"))? {
        Location::Directory(path) => Location::Directory(folder.join(path)),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(&Document { path: Path::new("/etc/c.toml"), text })
    }

    #[test]
    fn settings_replace_the_defaults() {
        let config =
            parse("[stores.default]\r\nurl = 'S3A://b/p/'\r\n[cache]\r\ndisk = 0\r\n[upload]\r\nslots = '2'").unwrap();
        assert_eq!(config.store.location, Location::S3 { bucket: "b".into(), prefix: "p/".into() });
        assert_eq!((config.cache, config.upload.slots), (CacheSettings { memory: 256 << 20, disk: 0 }, 2));
        let relative = parse("stores.default.url = '보관 함'").unwrap();
        assert_eq!(relative.store.location, Location::Directory("/etc/보관 함".into()));
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_remedy() {
        for (rest, expected) in [
            ("[cache]\nmemroy = 1", "line 4: cache.memroy: unknown key; did you mean `memory`?"),
            ("[cache]\ndisk = 'big'", "line 4: cache.disk: \"big\" is not a size; write one like"),
            ("[cahce]", "line 3: cahce: unknown key; did you mean `cache`?"),
            ("[cache]\ndisk = 10GB", "line 4: disk: "),
            ("[upload]\nslots = 0", "line 4: upload.slots: \"0\" should be a whole number from 1 to 256"),
        ] {
            let error = parse(&format!("[stores.default]\nurl = '/a'\n{rest}")).unwrap_err();
            assert!(error.to_string().starts_with(&format!("/etc/c.toml, {expected}")), "{error}");
        }
    }
}
