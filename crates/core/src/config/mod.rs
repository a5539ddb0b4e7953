//! The settings that sidecars, replay endpoints, mirrors and commands share, and the tables of the configuration file
//! that set them.

pub mod access;
pub mod sections;
pub mod topics;

use std::{collections::BTreeMap, time::Duration};

use coldlog_format::segment::Keyring;
use coldlog_store::StoreSettings;

use crate::{
    auth::AccessConfig,
    cache::CacheSettings,
    control::ControlSettings,
    policy::{DEFAULT_STORE, Policies, TransferRates},
    upload::UploadSettings,
};

/// The settings of a coldlog process, apart from the mirror's.
///
/// It includes the contents of the files that the configuration names, such as keys and certificates. Comparing two
/// values therefore also detects a change to one of those files.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The store that holds the index, and the segments of topics whose policy names no other.
    pub default_store: StoreSettings,
    /// The other stores, by name.
    pub other_stores: BTreeMap<String, StoreSettings>,
    /// The encryption keys, by name.
    pub keys: Keyring,
    /// The per-topic policies.
    pub policies: Policies,
    /// The TLS settings, and the clients that may connect.
    pub access: AccessConfig,
    /// The sizes of the memory and disk caches.
    pub cache: CacheSettings,
    /// The number of concurrent uploads, and their deadline.
    pub upload: UploadSettings,
    /// The process's rate limits, and how often it polls for control commands.
    pub control: ControlSettings,
    /// The prices for the status page's cost estimate.
    pub prices: Prices,
    /// The longest wait between two maintenance runs. Each wait is a random 50 to 100% of this time.
    pub maintenance_interval: Duration,
    /// The read rate of the background scrub, in bytes per second. 0 turns the scrub off.
    pub scrub_rate: u64,
}

/// A store's prices, in dollars.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prices {
    /// The price of storing one GiB for a month.
    pub gib_month: f64,
    /// The price of 1,000 write requests.
    pub thousand_writes: f64,
    /// The price of 1,000 read requests.
    pub thousand_reads: f64,
}

impl Config {
    /// Returns the default settings, with one store.
    pub fn with_store(default_store: StoreSettings) -> Self {
        Self {
            default_store,
            other_stores: BTreeMap::new(),
            keys: Keyring::default(),
            policies: Policies::default(),
            access: AccessConfig::default(),
            cache: CacheSettings { memory: 256 << 20, disk: 10 << 30 },
            upload: UploadSettings { slots: 10, timeout: Duration::from_secs(15 * 60) },
            control: ControlSettings {
                interval: Duration::from_secs(5),
                disk_floor: 10.0,
                rates: TransferRates::default(),
            },
            prices: Prices { gib_month: 0.023, thousand_writes: 0.005, thousand_reads: 0.0004 },
            maintenance_interval: Duration::from_secs(10 * 60),
            scrub_rate: 0,
        }
    }

    /// Returns the settings of the store with this name.
    pub fn store(&self, name: &str) -> Option<&StoreSettings> {
        if name == DEFAULT_STORE { Some(&self.default_store) } else { self.other_stores.get(name) }
    }
}
