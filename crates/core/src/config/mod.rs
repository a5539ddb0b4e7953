//! The settings that every role shares.

use std::{collections::BTreeMap, time::Duration};

use coldlog_format::segment::Keyring;
use coldlog_store::StoreSettings;

use crate::{
    auth::Access,
    cache::CacheSettings,
    control::ControlSettings,
    policy::{DEFAULT_STORE, Policies, Rates},
    upload::UploadSettings,
};

/// With the contents of the files that it names, so that two loads differ whenever a reload is due.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub default_store: StoreSettings,
    pub other_stores: BTreeMap<String, StoreSettings>,
    pub keys: Keyring,
    pub policies: Policies,
    pub access: Access,
    pub cache: CacheSettings,
    pub upload: UploadSettings,
    pub control: ControlSettings,
    pub prices: Prices,
    pub upkeep_interval: Duration,
    /// In bytes a second; 0 is off.
    pub scrub_rate: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prices {
    pub gib_month: f64,
    pub thousand_writes: f64,
    pub thousand_reads: f64,
}

impl Config {
    pub fn with_store(default_store: StoreSettings) -> Self {
        Self {
            default_store,
            other_stores: BTreeMap::new(),
            keys: Keyring::default(),
            policies: Policies::default(),
            access: Access::default(),
            cache: CacheSettings { memory: 256 << 20, disk: 10 << 30 },
            upload: UploadSettings { slots: 10, timeout: Duration::from_secs(15 * 60) },
            control: ControlSettings { interval: Duration::from_secs(5), disk_floor: 10.0, rates: Rates::default() },
            prices: Prices { gib_month: 0.023, thousand_writes: 0.005, thousand_reads: 0.0004 },
            upkeep_interval: Duration::from_secs(10 * 60),
            scrub_rate: 0,
        }
    }

    pub fn store(&self, name: &str) -> Option<&StoreSettings> {
        if name == DEFAULT_STORE { Some(&self.default_store) } else { self.other_stores.get(name) }
    }
}
