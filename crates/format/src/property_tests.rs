//! Seeded property tests of the parsers, on damaged copies of real inputs. `make fuzz` searches further.

use std::{fs, path::Path, sync::LazyLock};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};

use crate::{
    kafka::{Offset, batch::Header, fixtures, records, records::TransactionMarker},
    parser_checks as checks,
    segment::{Entry, IndexName, LogScanner, StoredMeta, TransactionOutcome},
};

/// Returns the name and bytes of each file in the format 1 fixture whose path contains `part`.
fn samples(part: &str) -> Vec<(String, Vec<u8>)> {
    let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/format-1/archive")];
    let mut found = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.to_str().unwrap().contains(part) {
            found.push((path.file_name().unwrap().to_str().unwrap().into(), fs::read(path).unwrap()));
        }
    }
    found.sort();
    found
}

/// Picks one of the inputs, replaces, inserts or removes a few bytes, and may truncate it.
fn damaged(inputs: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(vec![0, 1, 0x7f, 0x80, 0xff, b'0', b'9', b'-'])];
    (select(inputs), vec((any::<Index>(), byte, 0..8), 0..5)).prop_map(|(mut bytes, changes)| {
        for (at, byte, change) in changes {
            let at = at.index(bytes.len() + 1);
            match change {
                _ if at == bytes.len() => bytes.push(byte),
                0 => bytes.insert(at, byte),
                1 => drop(bytes.remove(at)),
                2 => bytes.truncate(at),
                _ => bytes[at] = byte,
            }
        }
        bytes
    })
}

/// Returns each batch in the fixture, which covers every magic and codec.
fn batches() -> Vec<Vec<u8>> {
    let mut batches = Vec::new();
    for (_, log) in samples("data/_plain_").into_iter().filter(|(name, _)| name.ends_with(".log")) {
        let mut rest = &log[..];
        while let Ok(header) = Header::parse(rest) {
            batches.push(rest.split_off(..header.size).unwrap().to_vec());
        }
    }
    batches
}

static METAS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| samples(".meta").into_iter().map(|(_, bytes)| bytes).collect());

fn index_inputs() -> Vec<Vec<u8>> {
    let names = samples("archive/").into_iter().map(|(name, _)| name.into_bytes());
    names.chain([&b"0\n2\n0 0\n3 17\n"[..], b"0\n1\na 2 99\n", &[1; 68]].map(<[u8]>::to_vec)).collect()
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_batches(parts in vec(damaged(batches()), 1..3)) {
        checks::batches(&parts.concat());
    }

    #[test]
    fn damaged_indexes(bytes in damaged(index_inputs())) {
        checks::indexes(&bytes);
    }

    #[test]
    fn damaged_metas(bytes in damaged(METAS.clone())) {
        prop_assert_eq!(StoredMeta::decode(&bytes.clone().into()).is_ok(), METAS.contains(&bytes));
        checks::meta(&bytes[..bytes.len().saturating_sub(4)]);
    }

    #[test]
    fn any_entry_has_a_name_that_parses_back(
        (start, length) in (0..i64::MAX / 2, 1..i64::MAX / 2),
        (first_epoch, last_epoch) in (0..i32::MAX, 0..i32::MAX),
        (attempt, max_timestamp, size) in (any::<u64>(), -1..=i64::MAX, 0..1u64 << 36),
    ) {
        let entry = Entry { attempt, max_timestamp, size, ..Entry::example(start..start + length, first_epoch, last_epoch) };
        prop_assert_eq!(IndexName::parse(&IndexName::Live(entry).to_string()), Some(IndexName::Live(entry)));
    }

    #[test]
    fn any_record_value_round_trips(offset in 0..1i64 << 40, value in vec(any::<u8>(), 0..300)) {
        let batch = bytes::Bytes::from(fixtures::plain(offset, &value));
        let mut seen = Vec::new();
        let note = |record: records::Record| {
            seen.push((record.offset, record.value));
            Ok(())
        };
        records::for_each(&Header::parse(&batch).unwrap(), &batch, note).unwrap();
        prop_assert_eq!(seen, [(Offset(offset), Some(value.into()))]);
    }

    #[test]
    fn a_scan_gives_each_transaction_its_next_marker(markers in vec((0..3i64, any::<bool>()), 1..20), at in any::<Index>()) {
        let mut scanner = LogScanner::new(Offset::ZERO..Offset(100));
        for (offset, &(producer, aborts)) in (0..).zip(&markers) {
            scanner.feed(&fixtures::marker(offset, producer, if aborts { TransactionMarker::Abort } else { TransactionMarker::Commit })).unwrap();
        }
        let at = at.index(markers.len());
        let next = markers[at..].iter().find(|(producer, _)| *producer == 1);
        let expected = next.map(|(_, aborts)| if *aborts { TransactionOutcome::Aborted } else { TransactionOutcome::Committed });
        prop_assert_eq!(scanner.finish().unwrap().transactions.outcome(1, Offset(at as i64)), expected);
    }
}
