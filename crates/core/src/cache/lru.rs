//! A segmented LRU, in which a sequential scan cannot evict the entries that are used repeatedly.
//!
//! New entries go into the probation list, which is evicted first and in order of arrival. Blocks that were already
//! read are therefore evicted before blocks that were read ahead. An entry that is used again later moves to the
//! protected list. A reader touches a block several times as it passes through, so uses in quick succession count as
//! one.

use std::{hash::Hash, time::Duration};

use lru::LruCache;
use tokio::time::Instant;

/// The time after an entry's first use within which further uses do not protect it.
const SINGLE_USE_WINDOW: Duration = Duration::from_secs(2);

/// The state in which an entry is inserted.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// The entry is on probation, and its first use is still to come.
    Unused,
    /// The entry is on probation, and the insertion counts as its first use.
    Used,
    /// The entry is protected at once.
    Protected,
}

/// A map that tracks the size of its entries and chooses which to evict.
pub struct SegmentedLru<K, V> {
    probation: LruCache<K, Slot<V>>,
    protected: LruCache<K, Slot<V>>,
    bytes: u64,
    protected_bytes: u64,
    /// The maximum total size of the protected entries. Above it, the least recently used ones return to probation.
    protected_limit: u64,
}

struct Slot<V> {
    value: V,
    bytes: u64,
    first_used: Option<Instant>,
}

impl<K: Hash + Eq, V> SegmentedLru<K, V> {
    pub fn new(protected_limit: u64) -> Self {
        let probation = LruCache::unbounded();
        let protected = LruCache::unbounded();
        Self { probation, protected, bytes: 0, protected_bytes: 0, protected_limit }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn contains(&self, key: &K) -> bool {
        self.probation.contains(key) || self.protected.contains(key)
    }

    /// Returns a value and records the use.
    pub fn get(&mut self, key: &K) -> Option<&V> {
        if let Some(slot) = self.probation.peek_mut(key)
            && slot.first_used.get_or_insert_with(Instant::now).elapsed() > SINGLE_USE_WINDOW
            && let Some((key, slot)) = self.probation.pop_entry(key)
        {
            self.protect(key, slot);
        }
        self.protected.get(key).or(self.probation.peek(key)).map(|slot| &slot.value)
    }

    pub fn insert(&mut self, key: K, value: V, bytes: u64, usage: Usage) {
        self.remove(&key);
        self.bytes += bytes;
        let slot = Slot { value, bytes, first_used: (usage != Usage::Unused).then(Instant::now) };
        if usage == Usage::Protected {
            self.protect(key, slot);
        } else {
            self.probation.put(key, slot);
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let protected = self.protected.pop(key).inspect(|slot| self.protected_bytes -= slot.bytes);
        let slot = protected.or_else(|| self.probation.pop(key))?;
        self.bytes -= slot.bytes;
        Some(slot.value)
    }

    /// Removes and returns the next entry to evict, if the entries total more than `limit` bytes.
    pub fn evict_above(&mut self, limit: u64) -> Option<(K, V)> {
        if self.bytes <= limit {
            return None;
        }
        let (key, slot) = self.probation.pop_lru().or_else(|| self.pop_protected())?;
        self.bytes -= slot.bytes;
        Some((key, slot.value))
    }

    fn protect(&mut self, key: K, slot: Slot<V>) {
        self.protected_bytes += slot.bytes;
        self.protected.put(key, slot);
        while self.protected_bytes > self.protected_limit
            && let Some((key, slot)) = self.pop_protected()
        {
            self.probation.put(key, slot);
        }
    }

    fn pop_protected(&mut self) -> Option<(K, Slot<V>)> {
        self.protected.pop_lru().inspect(|(_, slot)| self.protected_bytes -= slot.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(lru: &mut SegmentedLru<u32, ()>, key: u32) {
        lru.insert(key, (), 1, Usage::Unused);
        while lru.evict_above(10).is_some() {}
    }

    #[tokio::test(start_paused = true)]
    async fn a_scan_does_not_evict_entries_in_repeated_use() {
        let mut lru = SegmentedLru::new(3);
        add(&mut lru, 0);
        lru.get(&0);
        tokio::time::advance(2 * SINGLE_USE_WINDOW).await;
        lru.get(&0);
        for key in 1..100 {
            add(&mut lru, key);
            assert!(lru.get(&key).is_some() && lru.get(&key).is_some());
        }
        assert!(lru.contains(&0) && !lru.contains(&1));
        assert_eq!(lru.bytes(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn blocks_already_read_are_evicted_before_blocks_read_ahead() {
        let mut lru = SegmentedLru::new(3);
        for key in 0..100 {
            add(&mut lru, key);
            assert!(key < 9 || lru.get(&(key - 9)).is_some());
        }
    }
}
