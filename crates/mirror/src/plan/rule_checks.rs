//! Validates a table's rule. It mainly rejects a `drop` that can have no effect, which would leak a field into the
//! table.

use crate::{
    rows::paths::below,
    settings::{Format, TableRule},
};

/// The fields of a raw table that can be dropped.
const RAW_FIELDS: [&str; 3] = ["kafka_key", "kafka_headers", "kafka_value"];

/// Returns the reason why the rule is invalid, if it is. The format can come from a flag, so this cannot be checked
/// when the configuration file is parsed.
pub fn validation_error(rule: &TableRule) -> Option<String> {
    let drop_error =
        rule.drops.iter().find_map(|path| check_raw_drop(rule, path).or_else(|| check_renamed_drop(rule, path)));
    drop_error.or_else(|| check_nested_declarations(rule))
}

fn check_raw_drop(rule: &TableRule, path: &str) -> Option<String> {
    let can_apply = RAW_FIELDS.iter().any(|name| path.eq_ignore_ascii_case(name))
        || below(path, "kafka_headers").is_some_and(|rest| ["key", "value"].contains(&rest));
    (rule.format == Format::Raw && !can_apply).then(|| {
        format!(
            "drop cannot remove {path}, since the format raw keeps each value whole; give the table its records' format"
        )
    })
}

/// Checks that a drop uses the new names. Renames are applied before drops, and inner ones before outer ones.
fn check_renamed_drop(rule: &TableRule, path: &str) -> Option<String> {
    let renamed = |path: &str, from: usize| {
        rule.renames[from..].iter().fold(path.to_owned(), |path, rename| match below(&path, &rename.path) {
            Some("") => rename.new_path(),
            Some(rest) => format!("{}.{rest}", rename.new_path()),
            None => path,
        })
    };
    // The drop may have the old name of an inner field below the new name of an outer one.
    let half_renamed = rule.renames.iter().enumerate().find_map(|(at, rename)| {
        let rest = below(path, &renamed(&rename.path, at + 1))?;
        Some([renamed(&rename.path, at), rest.into()].join(".").trim_end_matches('.').to_owned())
    });
    let correct = Some(renamed(path, 0)).filter(|correct| correct != path).or(half_renamed)?;
    Some(format!("drop names {path}, which `rename` turns into {correct} first; drop {correct}"))
}

fn check_nested_declarations(rule: &TableRule) -> Option<String> {
    let paths = || rule.declared.iter().map(|declared| &declared.path);
    paths().find_map(|outer| {
        let is_inside = |inner: &&String| below(inner, outer).is_some_and(|rest| !rest.is_empty() || *inner != outer);
        let inner = paths().find(is_inside)?;
        Some(format!("schema declares both {outer} and {inner}; keep one of them"))
    })
}

/// Returns a path of the rule that starts with `payload.`, as if it went through Kafka Connect's envelope.
pub fn path_through_payload(rule: &TableRule) -> Option<&str> {
    let paths = rule.drops.iter().chain(rule.renames.iter().map(|rename| &rename.path));
    let paths = paths.chain(rule.declared.iter().map(|declared| &declared.path)).chain(&rule.event_time);
    let paths = paths.chain(rule.partition_by.iter().flatten().map(|part| &part.column));
    let mut paths = paths.map(String::as_str).chain(rule.filter.iter().flat_map(|filter| filter.paths()));
    paths.find(|path| below(path, "payload").is_some_and(|rest| !rest.is_empty()))
}
