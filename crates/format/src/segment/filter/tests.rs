use std::ops::Range;

use coldlog_common::error::Kind;

use super::{builder::MAX_BUFFERED_TERMS, *};
use crate::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{Entry, Keyring},
};

fn partition(number: i32) -> PartitionId {
    PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number }
}

fn keys() -> Keyring {
    Keyring::example(&[("main", 1)])
}

fn term(number: u64) -> Term {
    Term::key(&number.to_be_bytes())
}

fn entry(segment: i64) -> Entry {
    Entry::example(segment..segment + 1, 0, 0)
}

fn build_with(headers: &[&str], segment: i64, numbers: Range<u64>, key: Option<&str>) -> BuiltFilter {
    let headers = headers.iter().map(|name| name.to_string()).collect();
    let mut builder = FilterBuilder::new(IndexedFields { keys: true, headers });
    numbers.for_each(|number| builder.add(term(number)).unwrap());
    let keys = keys();
    builder.finish(&partition(0), &entry(segment), key.map(|name| (&keys, name))).unwrap()
}

fn build(segment: i64, numbers: Range<u64>) -> BuiltFilter {
    build_with(&[], segment, numbers, None)
}

fn open(built: &BuiltFilter) -> Filter {
    StoredFilter::decode(&built.description).unwrap().unpack(&partition(0), &keys()).unwrap()
}

fn slice(built: &BuiltFilter, range: Range<u64>) -> bytes::Bytes {
    built.pages.slice(range.start as usize..range.end as usize)
}

fn segments_with(built: &BuiltFilter, number: u64) -> Vec<bool> {
    let filter = open(built);
    let page = filter.only_page().unwrap_or_else(|| slice(built, filter.page_range(filter.page_of(term(number)))));
    filter.segments_with(term(number), page).unwrap()
}

fn merge(inputs: &[BuiltFilter], dropped: &[i64]) -> BuiltFilter {
    let is_kept = |digest| dropped.iter().all(|segment| SegmentDigest::of(&entry(*segment)) != digest);
    let filters = inputs.iter().map(open).collect();
    let mut merger = Merger::new(filters, is_kept, &partition(0), Some((&keys(), "main"))).unwrap();
    let mut pages = Vec::new();
    loop {
        match merger.step().unwrap() {
            MergeStep::Read { input, range } => merger.supply(input, slice(&inputs[input], range)).unwrap(),
            MergeStep::Write(bytes) => pages.extend(bytes),
            MergeStep::Finish => break,
        }
    }
    assert!(pages.len() as u64 <= merger.max_page_bytes().unwrap_or(0));
    BuiltFilter { description: merger.finish().unwrap(), pages: pages.into() }
}

/// Returns every value of each of the filter's sets.
fn values(built: &BuiltFilter) -> Vec<Vec<u64>> {
    let filter = open(built);
    let mut sets = vec![Vec::new(); filter.layout.sets.len()];
    for page in 0..filter.layout.pages() {
        let stored = filter.only_page().unwrap_or_else(|| slice(built, filter.page_range(page)));
        let opened = filter.open_page(page, stored).unwrap();
        filter.for_each_value(page, opened, |set, value| sets[set].push(value)).unwrap();
    }
    sets
}

#[test]
fn a_filter_has_every_key_and_few_others_in_under_two_bytes_each() {
    for count in [1000, 1025, 70_000] {
        let built = build(0, 0..count);
        assert!(((built.description.len() + built.pages.len()) as u64) < 2 * count, "{count}");
        let filter = open(&built);
        let values = values(&built).remove(0);
        let has = |number: &u64| values.binary_search(&filter.layout.value_of(filter.layout.sets[0], term(*number)));
        assert!((0..count).all(|number| has(&number).is_ok()));
        assert!((count..count + 50_000).filter(|number| has(number).is_ok()).count() < 40);
    }
}

#[test]
fn a_merge_keeps_every_value_whether_the_pages_become_more_or_fewer() {
    let inputs = [build(0, 0..3), build(1, 0..0), build(2, 100..70_000), build(3, 70_000..140_000)];
    let merged = merge(&inputs, &[]);
    assert_eq!(values(&merged), inputs.iter().flat_map(values).collect::<Vec<_>>());
    assert_eq!(segments_with(&merged, 2), [true, false, false, false]);
    assert_eq!(segments_with(&merged, 70_000), [false, false, false, true]);

    let pruned = merge(&[merged], &[2, 3]);
    assert!(pruned.pages.is_empty());
    assert_eq!(values(&pruned), inputs[..2].iter().flat_map(values).collect::<Vec<_>>());
}

#[test]
fn a_segment_with_more_keys_than_fit_in_memory_gets_several_sets() {
    let count = MAX_BUFFERED_TERMS as u64 + 10;
    let built = build(0, 0..count);
    assert_eq!(open(&built).layout.sets.len(), 2);
    let merged = merge(&[build(1, 0..1), built], &[]);
    assert_eq!([0, 500_000, count - 1].map(|number| segments_with(&merged, number)[1]), [true; 3]);
}

#[test]
fn a_merge_keeps_a_segment_once_for_each_set_of_fields_that_no_other_includes() {
    let inputs = [&["a"][..], &[], &["a"], &["b"]].map(|headers| build_with(headers, 0, 0..5, None));
    let merged = open(&merge(&inputs, &[]));
    let headers: Vec<_> = merged.segments().iter().flat_map(|segment| &segment.fields.headers).collect();
    assert!(merged.segments().len() == 2 && headers == ["a", "b"]);
}

#[test]
fn an_encrypted_filter_needs_its_key_and_its_partition() {
    let built = build_with(&["customer"], 0, 0..70_000, Some("main"));
    assert!(!built.description.windows(8).any(|window| window == b"customer"));
    assert!(built.pages[..16] != build(0, 0..70_000).pages[..16]);
    let stored = StoredFilter::decode(&built.description).unwrap();
    let failure = |number, keys| stored.unpack(&partition(number), &keys).err().unwrap().kind;
    assert_eq!((failure(0, Keyring::default()), failure(1, keys())), (Kind::Refused, Kind::DataLoss));
}

#[test]
fn a_damaged_page_is_an_error() {
    let built = build(0, 0..70_000);
    let filter = open(&built);
    let page = slice(&built, filter.page_range(filter.page_of(term(1))));
    assert_eq!(filter.segments_with(term(1), page.slice(1..)).unwrap_err().kind, Kind::DataLoss);
}

#[test]
fn the_stored_form_is_fixed() {
    let name = FilterName { id: FilterId { at_ms: 5, random: 0xab }, bytes: 70, key_digest: 0 };
    assert_eq!(name.to_string(), "0000000000005-00000000000000ab-000000000070-0000000000000000.filter");
    assert_eq!(FilterName::parse(&name.to_string()), Some(name));
    let terms = [Term::key(b"customer-1").0, Term::header(b"trace", b"1").0];
    assert_eq!(terms, [8951389733284560773, 13600588910424507840]);
    assert_eq!(
        hex::encode(build(0, 0..3).description),
        "636f6c646c6f67010a10714735feb17e29cc115a3beb129aa69f12220a0208011201001a01012201102a010a3204941b8cc73a0a000000\
         03ff2b730ca2c8d19e8669"
    );
}
