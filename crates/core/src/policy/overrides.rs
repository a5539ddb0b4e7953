//! Settings that were changed at run time, laid over the file's one key at a time.

use std::collections::BTreeMap;

use super::{NO_KEY, Pattern, Settings};

#[derive(Clone, Debug)]
pub struct Override {
    pub pattern: Pattern,
    pub key: String,
    /// It has passed `Settings::set`.
    pub value: String,
}

impl Override {
    pub fn store(&self) -> Option<&str> {
        (self.key == "store").then_some(&self.value)
    }

    pub fn key_name(&self) -> Option<&str> {
        (self.key == "encryption_key" && self.value != NO_KEY).then_some(&self.value)
    }
}

/// Oldest first.
#[derive(Clone, Debug, Default)]
pub struct Overrides(Vec<Override>);

impl Overrides {
    pub fn set(&mut self, pattern: &Pattern, key: &str, value: &str) {
        self.unset(pattern.as_str(), key);
        self.0.push(Override { pattern: pattern.clone(), key: key.into(), value: value.into() });
    }

    pub fn unset(&mut self, pattern: &str, key: &str) {
        self.0.retain(|entry| entry.pattern.as_str() != pattern || entry.key != key);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Override> {
        self.0.iter()
    }

    /// By key. The very name beats a glob, so that a change for all does not undo an exception. Otherwise the later wins.
    pub fn of(&self, name: &str) -> BTreeMap<&str, &Override> {
        let (exact, globs): (Vec<_>, Vec<_>) =
            self.0.iter().filter(|entry| entry.pattern.matches(name)).partition(|entry| entry.pattern.as_str() == name);
        globs.into_iter().chain(exact).map(|entry| (entry.key.as_str(), entry)).collect()
    }

    pub fn apply<T: Settings>(&self, name: &str, mut settings: T) -> T {
        for (key, entry) in self.of(name) {
            let _validated_when_read = settings.set(key, &entry.value);
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Rates;

    #[test]
    fn a_name_beats_a_glob_and_a_later_glob_an_earlier_one_key_by_key() {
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
            let Rates { upload, download } = overrides.apply(name, Rates { upload: 0, download: 9_000_000 });
            (upload / 1_000_000, download / 1_000_000)
        };
        assert_eq!(["orders", "offers", "users"].map(|name| rates(&overrides, name)), [(1, 3), (4, 3), (4, 9)]);
        overrides.unset("*", "upload_rate");
        assert_eq!(["offers", "users"].map(|name| rates(&overrides, name)), [(2, 3), (0, 9)]);
    }
}
