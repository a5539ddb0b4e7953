//! Settings that control commands change at run time. Each one overrides a single key of the configuration file.

use std::collections::BTreeMap;

use super::{KeyedSettings, NO_KEY, Pattern};

/// A value for one setting of the topics or sidecars that match a pattern.
#[derive(Clone, Debug)]
pub struct Override {
    /// The names that the override applies to.
    pub pattern: Pattern,
    /// The name of the setting.
    pub key: String,
    /// The value as text. [`KeyedSettings::set`] has already accepted it.
    pub value: String,
}

impl Override {
    /// Returns the name of the store that the override selects, if it selects one.
    pub fn store(&self) -> Option<&str> {
        (self.key == "store").then_some(&self.value)
    }

    /// Returns the name of the encryption key that the override selects, if it selects one.
    pub fn key_name(&self) -> Option<&str> {
        (self.key == "encryption_key" && self.value != NO_KEY).then_some(&self.value)
    }
}

/// A list of overrides, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Overrides(Vec<Override>);

impl Overrides {
    /// Adds an override, which replaces any earlier one with the same pattern and key.
    pub fn set(&mut self, pattern: &Pattern, key: &str, value: &str) {
        self.unset(pattern.as_str(), key);
        self.0.push(Override { pattern: pattern.clone(), key: key.into(), value: value.into() });
    }

    /// Removes the override with exactly this pattern and key.
    pub fn unset(&mut self, pattern: &str, key: &str) {
        self.0.retain(|entry| entry.pattern.as_str() != pattern || entry.key != key);
    }

    /// Returns the overrides, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Override> {
        self.0.iter()
    }

    /// Returns the overrides that take effect for a name, by key.
    ///
    /// An exact name takes precedence over a glob, so that a change for all names does not undo an exception. Among
    /// globs, the latest takes precedence.
    pub fn effective_for(&self, name: &str) -> BTreeMap<&str, &Override> {
        let (exact, globs): (Vec<_>, Vec<_>) =
            self.0.iter().filter(|entry| entry.pattern.matches(name)).partition(|entry| entry.pattern.as_str() == name);
        globs.into_iter().chain(exact).map(|entry| (entry.key.as_str(), entry)).collect()
    }

    /// Returns `settings` with the overrides for this name applied.
    pub fn apply<T: KeyedSettings>(&self, name: &str, mut settings: T) -> T {
        for (key, entry) in self.effective_for(name) {
            let _validated_when_read = settings.set(key, &entry.value);
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::TransferRates;

    #[test]
    fn exact_names_and_then_later_globs_take_precedence_for_each_key() {
        let mut overrides = Overrides::default();
        for (pattern, key, value) in [
            ("orders", "upload_rate", "1MB/s"),
            ("o*", "upload_rate", "2MB/s"),
            ("o*", "download_rate", "3MB/s"),
            ("*", "upload_rate", "4MB/s"),
        ] {
            overrides.set(&Pattern::new(pattern).unwrap(), key, value);
        }
        let rates = |overrides: &Overrides, name| {
            let TransferRates { upload, download } =
                overrides.apply(name, TransferRates { upload: 0, download: 9_000_000 });
            (upload / 1_000_000, download / 1_000_000)
        };
        assert_eq!(["orders", "offers", "users"].map(|name| rates(&overrides, name)), [(1, 3), (4, 3), (4, 9)]);
        overrides.unset("*", "upload_rate");
        assert_eq!(["offers", "users"].map(|name| rates(&overrides, name)), [(2, 3), (0, 9)]);
    }
}
