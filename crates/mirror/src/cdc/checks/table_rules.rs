//! Finds the parts of a table's current definition that Debezium would send incorrectly or not at all.

use super::{
    catalog::{SourceCatalog, SourceColumn, SourceTable},
    connector::Connector,
    postgres::identifier,
    problem::{Problem, name_pattern},
};
use crate::{
    rows::Value,
    settings::{TableRule, TimeUnit},
};

/// Types that Debezium sends, alone and in arrays.
const KNOWN_TYPES: &str = "bool int2 int4 int8 oid float4 float8 numeric text varchar bpchar char bytea uuid json jsonb \
    date time timetz timestamp timestamptz inet cidr macaddr macaddr8 int4range int8range numrange tsrange tstzrange \
    daterange citext hstore ltree geometry geography isbn";
/// Types that Debezium sends only outside arrays.
const KNOWN_SCALARS: &str =
    "bit varbit interval money name xml tsvector point box lseg line circle path polygon vector halfvec sparsevec";
/// When an update leaves a large value unchanged, Debezium sends null for these types instead of its placeholder.
const SCALARS_WITHOUT_PLACEHOLDER: &str = "varbit bit path polygon geometry geography vector halfvec sparsevec";
/// The only array element types for which Debezium sends its placeholder.
const ARRAYS_WITH_PLACEHOLDER: &str = "text varchar bpchar json jsonb bytea int4 int8 uuid";

const USE_JSON_CONVERTER: &str = "set `value.converter=org.apache.kafka.connect.json.JsonConverter` and \
    `value.converter.replace.null.with.default=false`";

fn has_type_in(column: &SourceColumn, types: &str) -> bool {
    types.split_whitespace().any(|name| name == column.type_name)
}

/// Returns the reason why the table should not be mirrored, or `None` if there is none. Either the connector leaves the
/// table out, or some of the rows in its snapshots get no change events under its name.
pub fn exclusion(table: &SourceTable) -> Option<String> {
    match table.is_captured {
        true => Some(format!("{}; {}", unstreamed_reason(table)?, exclusion_advice(table))),
        false => Some("is left out by the connector's include and exclude lists".into()),
    }
}

/// Returns a problem if the connector would snapshot the table's rows but not stream their changes.
pub fn needs_excluding(table: &SourceTable) -> Option<Problem> {
    let cause = unstreamed_reason(table).filter(|_| table.is_captured)?;
    Some(Problem::new(format!("{} {cause}", table.full_name()), exclusion_advice(table)))
}

fn unstreamed_reason(table: &SourceTable) -> Option<String> {
    match &table.root {
        Some(root) if table.published.is_none() => {
            Some(format!("is a partition whose changes are published as those of {root}, or not at all"))
        }
        _ if table.has_children => {
            Some("has the rows of tables that inherit from it in snapshots, but not their changes".into())
        }
        _ => None,
    }
}

fn exclusion_advice(table: &SourceTable) -> String {
    format!("add `{}` to table.exclude.list, or take it out of table.include.list", name_pattern(table))
}

/// Returns the problems of a table and of its mirrored columns.
pub fn problems(connector: &Connector, catalog: &SourceCatalog, table: &SourceTable, rule: &TableRule) -> Vec<Problem> {
    let of_columns = table.mirrored_columns(rule).flat_map(|column| {
        let found = [
            unpublished_column(connector, catalog, table, column),
            unknown_type(connector, column),
            missing_placeholder(connector, catalog, table, column),
            inexact_value(connector, column),
            replaced_null(connector, column),
            untyped_value(connector, column, rule),
            misread_unit(connector, column, rule),
        ];
        let problem =
            |(cause, remedy): ColumnProblem| Problem::of_column(table, &column.name, &cause, remedy.as_deref());
        found.into_iter().flatten().map(problem)
    });
    let of_table =
        [unpublished(connector, catalog, table), unreliable_key(connector, catalog, table)].into_iter().flatten();
    of_table.map(|(cause, remedy)| Problem::of_table(table, cause, &remedy)).chain(of_columns).collect()
}

/// The cause of a column's problem, and its remedy if there is one besides leaving the column out.
type ColumnProblem = (String, Option<String>);

fn column_problem(cause: impl Into<String>, remedy: impl Into<String>) -> Option<ColumnProblem> {
    Some((cause.into(), Some(remedy.into())))
}

fn unpublished(connector: &Connector, catalog: &SourceCatalog, table: &SourceTable) -> Option<(&'static str, String)> {
    let publication = identifier(connector.publication());
    let name = &table.sql_name;
    Some(match &table.published {
        Some(published) if published.rowfilter.is_none() => return None,
        Some(_) => ("has a row filter in the publication", republish_advice(connector, table)),
        None if !table.logs_whole_rows && !table.keys.iter().any(|key| key.is_identity) => (
            "is not in the publication, and PostgreSQL would refuse its updates and deletes there, since it has no key",
            "give it a primary key that is not deferrable, or leave it out of the connector's lists".into(),
        ),
        None if table.logs_whole_rows && has_unpublished_generated_column(catalog, table) => (
            "is not in the publication, and PostgreSQL would refuse its updates there, since its replica identity has a \
             generated column",
            "make its primary key its replica identity first".into(),
        ),
        None if table.is_unlogged => {
            let add = match catalog.publication.as_ref().is_some_and(|publication| publication.puballtables) {
                true => String::new(),
                false => format!("; ALTER PUBLICATION {publication} ADD TABLE {name}"),
            };
            ("is unlogged, so its changes are not published", format!("run `ALTER TABLE {name} SET LOGGED{add}`"))
        }
        None if table.is_partitioned => (
            "is partitioned, and its changes are not published under its name",
            format!(
                "run `ALTER PUBLICATION {publication} SET (publish_via_partition_root = true)`, and make sure that the \
                 publication has the table"
            ),
        ),
        None => ("is not in the publication", format!("run `ALTER PUBLICATION {publication} ADD TABLE {name}`")),
    })
}

/// Returns true if the publication leaves out a generated column. Before PostgreSQL 18 an unpublished generated column
/// does not block updates, so the result is false.
fn has_unpublished_generated_column(catalog: &SourceCatalog, table: &SourceTable) -> bool {
    let setting = catalog.publication.as_ref().and_then(|publication| publication.pubgencols.as_deref());
    setting.is_some_and(|setting| table.columns.iter().any(|it| !it.generated.is_empty() && it.generated != setting))
}

fn republish_advice(connector: &Connector, table: &SourceTable) -> String {
    let alter = format!("ALTER PUBLICATION {}", identifier(connector.publication()));
    format!("run `{alter} DROP TABLE {0}; {alter} ADD TABLE {0}`", table.sql_name)
}

/// Returns instructions for setting `REPLICA IDENTITY FULL`, or `None` if a column cannot be published. With that
/// identity, PostgreSQL refuses updates unless every column is published.
fn full_identity_advice(connector: &Connector, catalog: &SourceCatalog, table: &SourceTable) -> Option<String> {
    let alter = format!("ALTER PUBLICATION {}", identifier(connector.publication()));
    let has_generated = |kind: &str| table.columns.iter().any(|column| column.generated == kind);
    let mut statements = Vec::new();
    match catalog.publication.as_ref().and_then(|publication| publication.pubgencols.as_deref()) {
        Some(_) if has_generated("v") => return None,
        Some(setting) if setting != "s" && has_generated("s") => {
            statements.push(format!("{alter} SET (publish_generated_columns = stored)"));
        }
        _ => {}
    }
    let name = &table.sql_name;
    statements.extend(table.has_column_list.then(|| format!("{alter} DROP TABLE {name}; {alter} ADD TABLE {name}")));
    statements.push(format!("ALTER TABLE {name} REPLICA IDENTITY FULL"));
    let partitions = if table.is_partitioned { ", and set that identity for each partition" } else { "" };
    Some(format!("run `{}`{partitions}", statements.join("; ")))
}

/// Returns the cause and the remedy if the key in the table's events may fail to identify one row.
fn unreliable_key(
    connector: &Connector,
    catalog: &SourceCatalog,
    table: &SourceTable,
) -> Option<(&'static str, String)> {
    let custom = table.custom_key.and_then(|at| connector.custom_keys().into_iter().nth(at)).map(|(_, key)| key);
    // Without a primary key, Debezium uses any unique index.
    let has_primary = table.keys.iter().any(|key| key.is_primary);
    let mut candidates = table.keys.iter().filter(|key| key.is_primary || !has_primary);
    if custom.is_none() && candidates.any(|key| key.is_deferrable) {
        return Some((
            "has a deferrable key, so two rows can have the same key within a transaction",
            "replace the constraint with one that is NOT DEFERRABLE".into(),
        ));
    }
    let primary = table.keys.iter().find(|key| key.is_primary).map(|key| &key.columns);
    let key = custom.as_ref().or(primary)?;
    // A table without a replica identity is safe, because PostgreSQL refuses its updates and deletes.
    let identity = table.keys.iter().find(|key| key.is_identity)?;
    let is_logged = |name: &String| identity.columns.iter().any(|column| column.eq_ignore_ascii_case(name));
    (!table.logs_whole_rows && !key.iter().all(is_logged)).then(|| {
        let by_index = || "make a unique index of the key's columns its replica identity".into();
        let remedy = full_identity_advice(connector, catalog, table).unwrap_or_else(by_index);
        ("has a replica identity that lacks columns of its key, so deletes name no row", remedy)
    })
}

fn unpublished_column(
    connector: &Connector,
    catalog: &SourceCatalog,
    table: &SourceTable,
    column: &SourceColumn,
) -> Option<ColumnProblem> {
    let listed = table.published.as_ref().and_then(|published| published.attnames.as_ref());
    let is_listed = listed.map(|names| names.contains(&column.name));
    let generated_columns = catalog.publication.as_ref().and_then(|publication| publication.pubgencols.as_deref());
    let cause = "is generated, so PostgreSQL leaves it out of changes";
    match (&*column.generated, generated_columns) {
        ("s", Some(setting)) if setting != "s" && is_listed != Some(true) => {
            let publication = identifier(connector.publication());
            column_problem(
                cause,
                format!("run `ALTER PUBLICATION {publication} SET (publish_generated_columns = stored)`"),
            )
        }
        ("s", None) | ("v", _) => Some((cause.into(), None)),
        _ if is_listed == Some(false) => {
            column_problem("is not in the publication's column list", republish_advice(connector, table))
        }
        _ => None,
    }
}

fn unknown_type(connector: &Connector, column: &SourceColumn) -> Option<ColumnProblem> {
    let cause = format!("has a type that Debezium leaves out ({})", type_of(column));
    match has_type_in(column, KNOWN_SCALARS) {
        _ if column.dimensions > 1 => Some(("is an array of arrays, which Debezium cannot convert".into(), None)),
        _ if column.is_enum || has_type_in(column, KNOWN_TYPES) => None,
        true if column.is_array => Some((cause, None)),
        // Debezium sends the `name` type in snapshots, but treats it as unknown in changes.
        true if column.type_name != "name" => None,
        _ if connector.is("include.unknown.datatypes", "true") => None,
        _ => column_problem(cause, "set `include.unknown.datatypes=true`"),
    }
}

fn type_of(column: &SourceColumn) -> String {
    format!("{}{}", column.type_name, if column.is_array { "[]" } else { "" })
}

/// Finds a column for which Debezium sends null instead of its placeholder when an update leaves a large value
/// unchanged.
fn missing_placeholder(
    connector: &Connector,
    catalog: &SourceCatalog,
    table: &SourceTable,
    column: &SourceColumn,
) -> Option<ColumnProblem> {
    // PostgreSQL never moves a value of 24 bytes or fewer out of its row.
    let is_tiny = matches!(&*column.type_name, "bit" | "varbit") && (0..=128).contains(&column.modifier);
    let lacks_placeholder = match column.is_array {
        true => !has_type_in(column, ARRAYS_WITH_PLACEHOLDER),
        false => has_type_in(column, SCALARS_WITHOUT_PLACEHOLDER) && !is_tiny,
    };
    if !lacks_placeholder || !column.is_toastable || table.logs_whole_rows {
        return None;
    }
    let cause =
        format!("has a type ({}) whose large values become null when another column is updated", type_of(column));
    Some((cause, full_identity_advice(connector, catalog, table)))
}

fn inexact_value(connector: &Connector, column: &SourceColumn) -> Option<ColumnProblem> {
    match &*column.type_name {
        "numeric" | "money" if connector.is("decimal.handling.mode", "double") => {
            column_problem("is rounded to a double", "set `decimal.handling.mode=precise`")
        }
        "numeric"
            if !connector.is("decimal.handling.mode", "string")
                && !connector.is("event.converting.failure.handling.mode", "fail") =>
        {
            column_problem(
                "is a numeric, which becomes null if it is NaN, infinite, or very large and unchanged",
                "set `event.converting.failure.handling.mode=fail`",
            )
        }
        "timestamp" if connector.is("time.precision.mode", "nanoseconds") => column_problem(
            "is sent in nanoseconds, which overflow outside the years 1678 to 2261",
            "set `time.precision.mode=microseconds`",
        ),
        "time" | "timestamp" if !has_only_milliseconds(column) && connector.is("time.precision.mode", "connect") => {
            column_problem("is cut to milliseconds", "set `time.precision.mode=microseconds`")
        }
        _ => None,
    }
}

fn has_only_milliseconds(column: &SourceColumn) -> bool {
    (0..=3).contains(&column.modifier)
}

/// Finds a column whose nulls Kafka Connect's converter may replace with the column's default.
fn replaced_null(connector: &Connector, column: &SourceColumn) -> Option<ColumnProblem> {
    let remedy = match connector.get("value.converter") {
        _ if !column.has_nullable_default => return None,
        // The REST API does not show the settings of the worker's default converter.
        None => USE_JSON_CONVERTER,
        Some(class)
            if class.ends_with("JsonConverter")
                && !connector.is("value.converter.replace.null.with.default", "false") =>
        {
            "set `value.converter.replace.null.with.default=false`"
        }
        Some(class)
            if class.starts_with("io.confluent.connect.avro.")
                && !connector.is("value.converter.ignore.default.for.nullables", "true") =>
        {
            "set `value.converter.ignore.default.for.nullables=true`"
        }
        Some(class) if class.starts_with("io.apicurio.") => USE_JSON_CONVERTER,
        Some(_) => return None,
    };
    column_problem("has a default, which the converter may send in place of null", remedy)
}

/// Finds a column whose type is lost in schemaless JSON and is not declared in the table's rule.
fn untyped_value(connector: &Connector, column: &SourceColumn, rule: &TableRule) -> Option<ColumnProblem> {
    if !connector.is("value.converter.schemas.enable", "false") {
        return None;
    }
    let is_declared = rule.declared.iter().any(|declared| declared.path == column.name);
    let cause = format!("comes as JSON with no schema, which does not show that it is a {}", type_of(column));
    let or_schemas = |remedy: &str| format!("set `value.converter.schemas.enable=true` (or {remedy})");
    match &*column.type_name {
        "numeric" | "money" if !connector.is("decimal.handling.mode", "string") => {
            column_problem(cause, or_schemas("decimal.handling.mode=string"))
        }
        "date" | "time" | "timestamp" | "bytea" if !is_declared => {
            column_problem(cause, or_schemas("declare its type in `schema`"))
        }
        _ => None,
    }
}

/// Returns the unit in which Debezium sends a time or timestamp, or `None` if it sends text.
fn sent_unit(connector: &Connector, column: &SourceColumn) -> Option<TimeUnit> {
    let mode = connector.get("time.precision.mode").unwrap_or("adaptive").to_ascii_lowercase();
    Some(match &*mode {
        "isostring" => return None,
        "connect" => TimeUnit::Milliseconds,
        "nanoseconds" => TimeUnit::Nanoseconds,
        "microseconds" => TimeUnit::Microseconds,
        "adaptive_time_microseconds" if column.type_name == "time" => TimeUnit::Microseconds,
        _ if has_only_milliseconds(column) => TimeUnit::Milliseconds,
        _ => TimeUnit::Microseconds,
    })
}

/// Finds a time column whose unit would be misread. Without a schema, the mirror assumes the declared unit, or else
/// microseconds.
fn misread_unit(connector: &Connector, column: &SourceColumn, rule: &TableRule) -> Option<ColumnProblem> {
    // The REST API does not show the settings of the worker's default converter.
    let may_lack_schemas =
        connector.get("value.converter").is_none() || connector.is("value.converter.schemas.enable", "false");
    if !may_lack_schemas || !has_type_in(column, "time timestamp") {
        return None;
    }
    let declared = rule.declared.iter().find(|declared| declared.path == column.name)?;
    let sample = if let Value::List(items) = &declared.sample { items.first()? } else { &declared.sample };
    let is_time = matches!(sample, Value::Time(_) | Value::Timestamp(_) | Value::Timestamptz(_));
    let sent = sent_unit(connector, column)?;
    if !is_time || sent == declared.unit.unwrap_or(TimeUnit::Microseconds) {
        return None;
    }
    let (unit, symbol) = match sent {
        TimeUnit::Milliseconds => ("milliseconds", "ms"),
        TimeUnit::Nanoseconds => ("nanoseconds", "ns"),
        _ => ("microseconds", "us"),
    };
    let cause = format!("comes as a count of {unit}, and with no schema would be read in another unit");
    match declared.unit {
        Some(_) => column_problem(cause, format!("declare it in `schema` as \"timestamp({symbol})\"")),
        None => column_problem(cause, "set `time.precision.mode=microseconds`"),
    }
}
