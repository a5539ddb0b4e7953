//! Finds the fields that a table's rule names by a dotted path.
//!
//! A path matches names ignoring case, unless the same object has a field that matches exactly.

use std::borrow::Cow;

use super::{Fields, Value};

/// The separator between a type's namespace and its short name, in the name of a union's branch.
pub const NAMESPACE_END: &str = "__";

/// Returns the rest of `path` after the field `name`, or None if it does not start with that field. The rest is empty
/// if the path ends there. A field's name may contain dots.
pub fn below<'p>(path: &'p str, name: &str) -> Option<&'p str> {
    let (head, rest) = path.split_at_checked(name.len())?;
    let is_same = head.eq_ignore_ascii_case(name) || !head.is_ascii() && head.to_lowercase() == name.to_lowercase();
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }.filter(|_| is_same)
}

/// Calls `found` for each field at `path`, in every item of the lists and maps on the way.
pub fn visit<'a>(value: &mut Value<'a>, path: &str, found: &mut impl FnMut(&mut (Cow<'a, str>, Value<'a>))) {
    match value {
        Value::List(items) => items.iter_mut().for_each(|item| visit(item, path, found)),
        Value::Map(pairs) => pairs.iter_mut().for_each(|(_, item)| visit(item, path, found)),
        Value::Branch(inner) => visit(inner, path, found),
        Value::Inexact(pair) if pair[0] == Value::Null => visit(&mut pair[1], path, found),
        Value::Struct(fields) => {
            for (at, rest) in matches(fields, path) {
                match rest {
                    "" => found(&mut fields[at]),
                    rest => visit(&mut fields[at].1, rest, found),
                }
            }
        }
        _ => {}
    }
}

/// Returns the index of each field that the path starts with, and the rest of the path.
fn matches<'p>(fields: &Fields, path: &'p str) -> Vec<(usize, &'p str)> {
    let mut found: Vec<_> =
        fields.iter().enumerate().filter_map(|(at, (name, _))| Some((at, below(path, name)?))).collect();
    let is_exact = |(at, _): &(usize, &str)| path.starts_with(&*fields[*at].0);
    if found.iter().any(is_exact) {
        found.retain(is_exact);
    }
    found
}

/// Removes each field and map entry at `path`, and returns true if there was one.
///
/// The path may leave out the name of a union's branch, or its namespace, since a union can gain branches at any time.
pub fn remove(value: &mut Value, path: &str) -> bool {
    let mut is_found = false;
    match value {
        Value::List(items) => items.iter_mut().for_each(|item| is_found |= remove(item, path)),
        Value::Map(pairs) => pairs.retain_mut(|(key, item)| {
            let rest = below(path, &key.plain());
            is_found |= rest == Some("") || remove(item, path) | rest.is_some_and(|rest| remove(item, rest));
            rest != Some("")
        }),
        Value::Inexact(pair) => pair.iter_mut().for_each(|version| is_found |= remove(version, path)),
        Value::Branch(inner) => {
            is_found = remove(inner, path);
            if let Value::Struct(branches) = &mut **inner {
                branches.retain_mut(|(name, branch)| {
                    let rest = name.rsplit_once(NAMESPACE_END).and_then(|(_, short)| below(path, short));
                    is_found |=
                        rest == Some("") || remove(branch, path) | rest.is_some_and(|rest| remove(branch, rest));
                    rest != Some("")
                });
            }
        }
        Value::Struct(fields) => {
            let mut dropped = Vec::new();
            for (at, rest) in matches(fields, path) {
                dropped.extend(rest.is_empty().then_some(at));
                is_found |= rest.is_empty() || remove(&mut fields[at].1, rest);
            }
            if !dropped.is_empty() {
                let mut positions = 0..;
                fields.retain(|_| positions.next().is_some_and(|at| dropped.binary_search(&at).is_err()));
            }
        }
        _ => {}
    }
    is_found
}

/// Returns the value at `path`, without looking inside lists or maps.
pub fn find<'a>(value: &'a Value<'a>, path: &str) -> Option<&'a Value<'a>> {
    let Value::Struct(fields) = value.unbranched(true) else { return None };
    let inside =
        |(at, rest): (usize, &str)| if rest.is_empty() { Some(&fields[at].1) } else { find(&fields[at].1, rest) };
    matches(fields, path).into_iter().find_map(inside)
}
