//! A segmented LRU, in which a sequential scan cannot evict the entries that are used repeatedly.
//!
//! An entry that was read ahead waits in the list of unused entries, and moves to the probation list at its first use.
//! Probation is evicted first, so that a fast reader does not evict the blocks that were read ahead for a slow one. An
//! entry that is used again later moves to the protected list. A reader touches a block several times as it passes
//! through, so uses in quick succession count as one.

use std::{hash::Hash, time::Duration};

use lru::LruCache;
use tokio::time::Instant;

/// The time after an entry's first use within which further uses do not protect it.
const SINGLE_USE_WINDOW: Duration = Duration::from_secs(2);
/// The time after which an unused entry is evicted before all others, because its reader has probably left.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// The list that an entry is in.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// The entry's first use is still to come.
    Unused,
    /// The entry was used once, and is on probation.
    Used,
    /// The entry is protected.
    Protected,
}

/// A map that tracks the size of its entries and chooses which to evict.
pub struct SegmentedLru<K, V> {
    unused: List<K, V>,
    probation: List<K, V>,
    protected: List<K, V>,
    /// The size that the entries are meant to fill.
    capacity: u64,
    /// The maximum total size of the protected entries. Above it, the least recently used ones return to probation.
    protected_limit: u64,
}

struct List<K, V> {
    slots: LruCache<K, Slot<V>>,
    bytes: u64,
}

struct Slot<V> {
    value: V,
    bytes: u64,
    /// The time of the first use, or of the insertion while the entry is unused.
    since: Instant,
}

impl<K: Hash + Eq, V> List<K, V> {
    fn new() -> Self {
        Self { slots: LruCache::unbounded(), bytes: 0 }
    }

    fn push(&mut self, key: K, slot: Slot<V>) {
        self.bytes += slot.bytes;
        self.slots.put(key, slot);
    }

    fn take(&mut self, key: &K) -> Option<(K, Slot<V>)> {
        self.slots.pop_entry(key).inspect(|(_, slot)| self.bytes -= slot.bytes)
    }

    fn take_oldest(&mut self) -> Option<(K, Slot<V>)> {
        self.slots.pop_lru().inspect(|(_, slot)| self.bytes -= slot.bytes)
    }
}

impl<K: Hash + Eq, V> SegmentedLru<K, V> {
    pub fn new(capacity: u64, protected_limit: u64) -> Self {
        Self { unused: List::new(), probation: List::new(), protected: List::new(), capacity, protected_limit }
    }

    pub fn bytes(&self) -> u64 {
        self.unused.bytes + self.probation.bytes + self.protected.bytes
    }

    pub fn contains(&self, key: &K) -> bool {
        [&self.unused, &self.probation, &self.protected].iter().any(|list| list.slots.contains(key))
    }

    /// Returns a value without recording a use.
    pub fn peek(&self, key: &K) -> Option<&V> {
        let slot = [&self.unused, &self.probation, &self.protected].into_iter().find_map(|list| list.slots.peek(key));
        slot.map(|slot| &slot.value)
    }

    /// Returns a value and records the use.
    pub fn get(&mut self, key: &K) -> Option<&V> {
        if let Some((key, slot)) = self.unused.take(key) {
            self.probation.push(key, Slot { since: Instant::now(), ..slot });
        } else if self.probation.slots.peek(key).is_some_and(|slot| slot.since.elapsed() > SINGLE_USE_WINDOW)
            && let Some((key, slot)) = self.probation.take(key)
        {
            self.protect(key, slot);
        }
        self.protected.slots.get(key).or(self.probation.slots.peek(key)).map(|slot| &slot.value)
    }

    pub fn insert(&mut self, key: K, value: V, bytes: u64, usage: Usage) {
        self.remove(&key);
        let slot = Slot { value, bytes, since: Instant::now() };
        match usage {
            Usage::Unused => self.unused.push(key, slot),
            Usage::Used => self.probation.push(key, slot),
            Usage::Protected => self.protect(key, slot),
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let lists = [&mut self.unused, &mut self.probation, &mut self.protected];
        lists.into_iter().find_map(|list| list.take(key)).map(|(_, slot)| slot.value)
    }

    /// Removes and returns the next entry to evict, if the entries total more than `limit` bytes.
    pub fn evict_above(&mut self, limit: u64) -> Option<(K, V)> {
        if self.bytes() <= limit {
            return None;
        }
        let Self { unused, probation, protected, capacity, .. } = self;
        // Probation keeps an eighth of the capacity, since its newest entries may still be being read.
        let lists = if unused.slots.peek_lru().is_some_and(|(_, slot)| slot.since.elapsed() > ABANDONED_AFTER) {
            [unused, probation, protected]
        } else if probation.bytes > *capacity / 8 {
            [probation, protected, unused]
        } else if unused.bytes > *capacity / 4 * 3 {
            [unused, probation, protected]
        } else if unused.bytes > 0 {
            [protected, probation, unused]
        } else {
            [probation, protected, unused]
        };
        lists.into_iter().find_map(List::take_oldest).map(|(key, slot)| (key, slot.value))
    }

    fn protect(&mut self, key: K, slot: Slot<V>) {
        self.protected.push(key, slot);
        while self.protected.bytes > self.protected_limit
            && let Some((key, slot)) = self.protected.take_oldest()
        {
            self.probation.push(key, slot);
        }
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
        let mut lru = SegmentedLru::new(10, 3);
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
    async fn a_fast_reader_does_not_evict_what_was_read_ahead_for_a_slow_one_until_it_is_abandoned() {
        let mut lru = SegmentedLru::new(10, 3);
        (1000..1003).for_each(|key| add(&mut lru, key));
        for key in 0..100 {
            add(&mut lru, key);
            assert!(key < 3 || lru.get(&(key - 3)).is_some());
        }
        assert!((1000..1003).all(|key| lru.contains(&key)));

        tokio::time::advance(2 * ABANDONED_AFTER).await;
        (100..103).for_each(|key| add(&mut lru, key));
        assert!(!(1000..1003).any(|key| lru.contains(&key)));
    }
}
