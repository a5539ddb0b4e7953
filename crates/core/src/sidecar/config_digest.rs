//! Computes the digests with which `status` finds a sidecar whose configuration differs from the others'.
//!
//! The digests cover the parsed settings, so comments, line numbers, paths and credentials may differ between sidecars.
//! `status` compares the digests of sidecars that have the same version number, so the hashed text may change only
//! together with the version. This module spells that text out, because derived `Debug` output would change whenever a
//! type or a field is renamed.

use std::collections::BTreeMap;

use twox_hash::XxHash3_128;

use crate::{
    config::Config,
    policy::{Policy, RetentionLimits, TransferRates},
};

/// Returns the version, and a digest of each part of the configuration that all sidecars should share.
pub fn config_digests(config: &Config) -> BTreeMap<String, String> {
    let digest = |text: String| format!("{:016x}", XxHash3_128::oneshot(text.as_bytes()) as u64);
    let keys: Vec<_> = config.keys.0.iter().map(|(name, key)| (name, key.fingerprint())).collect();
    let rules = config.policies.rules.iter();
    let rules: Vec<_> =
        rules.map(|rule| format!("({:?}, {})", rule.pattern.as_str(), policy_text(&rule.policy))).collect();
    BTreeMap::from([
        ("version".into(), env!("CARGO_PKG_VERSION").into()),
        ("stores".into(), digest(format!("{:?}", config.other_stores.keys()))),
        ("keys".into(), digest(format!("{keys:?}"))),
        ("topics".into(), digest(format!("[{}]", rules.join(", ")))),
        ("settings".into(), digest(settings_text(config))),
    ])
}

fn settings_text(config: &Config) -> String {
    let cache = &config.cache;
    let upload = &config.upload;
    let control = &config.control;
    format!(
        "(CacheSettings {{ memory: {}, disk: {} }}, UploadSettings {{ slots: {}, timeout: {:?} }}, \
         ControlSettings {{ interval: {:?}, disk_floor: {:?}, rates: {} }}, {:?})",
        cache.memory,
        cache.disk,
        upload.slots,
        upload.timeout,
        control.interval,
        control.disk_floor,
        rates_text(control.rates),
        config.maintenance_interval,
    )
}

fn policy_text(policy: &Policy) -> String {
    // The pattern names every field, so that a new setting cannot be left out by mistake.
    let Policy {
        enabled,
        store,
        zstd,
        encryption_key,
        indexed,
        retention,
        keep_local,
        keep_deleted,
        rates,
        partition_rates,
        quota,
        pauses_over_quota,
        mirror,
    } = policy;
    let indexed = if indexed.is_empty() { String::new() } else { format!(" {} {:?}", indexed.keys, indexed.headers) };
    format!(
        "Policy {{ enabled: {enabled}, store: {store:?}, zstd: {zstd}, encryption_key: {encryption_key:?}, \
         retention: {}, keep_local: {}, keep_deleted: {keep_deleted:?}, rates: {}, partition_rates: {}, \
         quota: {quota:?}, pauses_over_quota: {pauses_over_quota}, mirror: Mirroring {{ byte_rate: {}, \
         record_rate: {}, skip_after_offsets: {:?}, skip_after_time: {:?} }} }}{indexed}",
        retention_text(*retention),
        retention_text(*keep_local),
        rates_text(*rates),
        rates_text(*partition_rates),
        mirror.byte_rate,
        mirror.record_rate,
        mirror.skip_after_offsets,
        mirror.skip_after_time,
    )
}

fn retention_text(limits: RetentionLimits) -> String {
    format!("Keep {{ age: {:?}, bytes: {:?} }}", limits.age, limits.bytes)
}

fn rates_text(rates: TransferRates) -> String {
    format!("Rates {{ upload: {}, download: {} }}", rates.upload, rates.download)
}

#[cfg(test)]
mod tests {
    use coldlog_store::{Location, StoreSettings};

    use super::*;

    #[test]
    fn the_hashed_text_does_not_change() {
        assert_eq!(
            settings_text(&Config::with_store(StoreSettings::at(Location::Directory("store".into())))),
            "(CacheSettings { memory: 268435456, disk: 10737418240 }, UploadSettings { slots: 10, timeout: 900s }, \
             ControlSettings { interval: 5s, disk_floor: 10.0, rates: Rates { upload: 0, download: 0 } }, 600s)"
        );
        let policy = Policy { enabled: true, zstd: true, pauses_over_quota: true, quota: Some(7), ..Policy::default() };
        assert_eq!(
            policy_text(&policy),
            "Policy { enabled: true, store: \"default\", zstd: true, encryption_key: None, \
             retention: Keep { age: None, bytes: None }, keep_local: Keep { age: None, bytes: None }, \
             keep_deleted: None, rates: Rates { upload: 0, download: 0 }, \
             partition_rates: Rates { upload: 0, download: 0 }, quota: Some(7), pauses_over_quota: true, \
             mirror: Mirroring { byte_rate: 0, record_rate: 0, skip_after_offsets: None, skip_after_time: None } }"
        );
    }
}
