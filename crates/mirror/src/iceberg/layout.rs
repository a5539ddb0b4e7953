//! Creates a table, and keeps its columns, partitioning and properties in line with its rule, which is its `[[tables]]`
//! entry in the configuration.

use std::{collections::HashMap, sync::Arc};

use coldlog_common::error::{Context, Kind, Result, bail};
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{NestedFieldRef, PartitionSpec, PrimitiveType, Schema, TableMetadata},
};

use super::{
    catalog::{CommitProposal, NewTable, TableName},
    lakehouse::Lakehouse,
    partitioning::{Partitioning, spec},
    progress::{PROGRESS, Progress},
    replace,
    table::Table,
};
use crate::{
    library_errors::iceberg_error,
    rows::{
        Columns, Fields, NULLS, Value,
        evolve::{ColumnLimits, SchemaDraft, column_for},
        nest,
        paths::below,
        retype::{NewTypes, can_hold},
        transform,
    },
    settings::{Format, HISTORY_AGE_MS, HISTORY_MIN_SNAPSHOTS, TARGET_FILE_BYTES, TableRule},
};

/// The property that holds the format of the table's records, or `errors` for a dead-letter table.
pub const FORMAT: &str = "coldlog.format";
/// The property that holds the topic that the table is named after.
pub const NAMED_FOR: &str = "coldlog.named-for";
/// The property that says whether a JSON table unwraps Kafka Connect's envelope: `unwrap` or `keep`.
const ENVELOPE: &str = "coldlog.connect-envelope";
/// The property that holds the `drop` paths that the table was last written with, as a JSON list.
const DROPS: &str = "coldlog.dropped-fields";

const DEFAULT_PROPERTIES: [(&str, &str); 6] = [
    (TARGET_FILE_BYTES, "134217728"),
    (HISTORY_AGE_MS, "604800000"),
    (HISTORY_MIN_SNAPSHOTS, "5"),
    ("write.parquet.compression-codec", "zstd"),
    ("write.metadata.delete-after-commit.enabled", "true"),
    ("write.metadata.previous-versions-max", "20"),
];

/// The name, fixed columns and settings that a table should have.
pub struct TableLayout<'a> {
    pub name: TableName,
    pub rule: &'a TableRule,
    pub format: &'static str,
    pub named_for: Option<&'a str>,
    /// Sample values for the columns that the table has regardless of its records.
    pub columns: Fields<'static>,
}

impl TableLayout<'_> {
    /// Loads or creates the table, and updates it to match this layout.
    pub fn open(&self, lakehouse: &Arc<Lakehouse>) -> Result<Table> {
        let mut table = Table::load_or_create(lakehouse, &self.name, || self.new_table().context(&self.name))?;
        Progress::of(&table)?;
        for (property, wanted) in self.identifying_properties() {
            if let Some(found) = table.property(property).filter(|found| *found != wanted) {
                let advice = match property {
                    FORMAT => format!("pass --format {found} or a --config with that format, or name another table"),
                    _ => "change that property, or name another table".into(),
                };
                bail!(Config, "{} has {property} = {found}, not {wanted}; {advice} in [[tables]]", self.name);
            }
        }
        if let Some(path) = missing_drop(&table, self.rule) {
            tracing::warn!("{}: `drop` no longer names {path}, so new rows have that field", self.name);
        }
        self.replace_declared(&mut table)?;
        table.commit(|table| {
            let mut draft = self.existing_columns(table)?;
            self.add_columns(&mut draft)?;
            let mut properties = self.properties();
            properties
                .extend(table.property(PROGRESS).is_none().then(|| (PROGRESS.into(), Progress::default().encode())));
            if !self.rule.drops.is_empty() || table.property(DROPS).is_some() {
                properties.insert(DROPS.into(), serde_json::json!(self.rule.drops).to_string());
            }
            if self.rule.format == Format::Json && table.property(ENVELOPE).is_none() {
                // A table that has rows but lacks this property was written by release 0.1.0, which kept the envelope.
                // Its queries and its rule use paths that include the envelope, so it must stay.
                let has_rows = table.metadata().current_snapshot().is_some();
                properties.insert(ENVELOPE.into(), if has_rows { "keep" } else { "unwrap" }.into());
            }
            proposal(table, self.rule, draft.schema, properties)
        })?;
        Ok(table)
    }

    /// Returns a draft of the table's columns, with the rule's renames applied.
    fn existing_columns<'t>(&self, table: &'t Table) -> Result<SchemaDraft<'t>> {
        let mut draft = draft(table, &[]);
        // The case has to match: renaming the field `E` must not rename the column `e`.
        for rename in self.rule.renames.iter().filter(|rename| !transform::is_built_in(&rename.path)) {
            if draft.schema.field_by_name(&rename.path).is_some()
                && draft.schema.field_by_name_case_insensitive(&rename.new_path()).is_none()
            {
                draft.rename(&rename.path, &rename.name)?;
            }
        }
        Ok(draft)
    }

    /// Replaces the columns that are declared with a type to which Iceberg cannot promote them.
    fn replace_declared(&self, table: &mut Table) -> Result<()> {
        let new_types = |table: &Table| {
            let draft = self.existing_columns(table)?;
            let mut types = NewTypes::default();
            for (path, sample) in self.declarations() {
                let old = column_at(&draft.schema, path).cloned();
                let Some((old, wanted)) = old.zip(column_for(&sample)) else { continue };
                // A timestamp with no zone is acceptable as an event time. A narrower column is promoted in place
                // later.
                let is_local_time = *old.field_type == PrimitiveType::Timestamp.into()
                    && self.rule.declared.iter().all(|declared| declared.path != path);
                if !is_local_time && !can_hold(&old, &wanted) && !can_hold(&wanted, &old) {
                    types.0.insert(old.id, wanted);
                }
            }
            Result::<_>::Ok(types)
        };
        if self.declarations().next().is_none() || new_types(table)?.is_empty() {
            return Ok(());
        }
        // Add the fixed columns first, because the rewritten rows may need the `RESCUED` column. The rule's
        // partitioning may need the new types, so `open` applies it afterwards.
        table.commit(|table| {
            let mut draft = self.existing_columns(table)?;
            draft.absorb_sample(&self.without_dropped(self.columns.clone()))?;
            proposal(table, &TableRule::default(), draft.schema, HashMap::new())
        })?;
        let types = new_types(table)?;
        if types.is_empty() { Ok(()) } else { replace::replace_columns(table, self.rule, &types) }
    }

    /// Returns the paths whose type the rule declares, each with a sample value of that type.
    fn declarations(&self) -> impl Iterator<Item = (&str, Value<'static>)> {
        let rule = self.rule;
        let is_declared = |path: &str| rule.declared.iter().any(|declared| declared.path.eq_ignore_ascii_case(path));
        // JSON has no time type, so a column that is partitioned by time is assumed to hold timestamps.
        let by_time = rule.partition_by.iter().flatten().filter(|part| part.is_by_time()).map(|part| &part.column);
        let by_time = by_time.filter(move |path| rule.format == Format::Json && !is_declared(path));
        let times = rule.event_time.iter().chain(by_time).filter(|path| !transform::is_built_in(path));
        let is_event_time = |path: &str| rule.event_time.as_ref().is_some_and(|time| time.eq_ignore_ascii_case(path));
        let declared = rule.declared.iter().filter(move |declared| !is_event_time(&declared.path));
        times.map(|path| (&**path, Value::Timestamptz(1))).chain(declared.map(|it| (&*it.path, it.sample.clone())))
    }

    fn without_dropped<'v>(&self, fields: Fields<'v>) -> Value<'v> {
        let mut row = Value::Struct(fields);
        transform::drop_fields(self.rule, &mut row, &mut |_| {});
        row
    }

    /// Returns the properties that must not differ between an existing table and this layout.
    fn identifying_properties(&self) -> impl Iterator<Item = (&str, &str)> {
        [(FORMAT, self.format)].into_iter().chain(self.named_for.map(|topic| (NAMED_FOR, topic)))
    }

    fn properties(&self) -> HashMap<String, String> {
        self.identifying_properties()
            .map(|(name, value)| (name.into(), value.into()))
            .chain(self.rule.properties.clone())
            .collect()
    }

    fn new_table(&self) -> Result<NewTable> {
        let mut draft = SchemaDraft::new(&Schema::builder().build().map_err(iceberg_error)?, 0, |_| Ok(()));
        self.add_columns(&mut draft)?;
        let by_day = [Partitioning::by_day(self.rule.event_time.as_deref().unwrap_or(transform::TIMESTAMP))];
        let spec = spec(self.rule.partition_by.as_deref().unwrap_or(&by_day), &draft.schema)?;
        let defaults = DEFAULT_PROPERTIES.map(|(name, value)| (name.into(), value.into()));
        let properties =
            defaults.into_iter().chain([(PROGRESS.into(), Progress::default().encode())]).chain(self.properties());
        Ok(NewTable { schema: draft.schema, spec, properties: properties.collect() })
    }

    /// Adds the fixed and the declared columns to the draft.
    fn add_columns(&self, draft: &mut SchemaDraft) -> Result<()> {
        // Check this column separately, because a string column accepts any value as text and would pass the check
        // below.
        let has_foreign_nulls = draft.schema.field_by_name(NULLS).is_some_and(|it| it.field_type.is_primitive());
        if self.rule.format == Format::Json && has_foreign_nulls {
            bail!(Config, "the mirror needs a column named {NULLS}, so rename the existing column with another engine");
        }
        let declared = self.declarations().map(|(path, sample)| (Some(path), vec![nest(path, sample)]));
        for (path, fields) in [(None, self.columns.clone())].into_iter().chain(declared) {
            let row = self.without_dropped(fields);
            let fitted = draft.absorb_sample(&row).and_then(|()| Columns::new(&draft.schema)?.push(&row));
            match (path, fitted) {
                (_, Ok(())) => {}
                // The column exists, so `replace_declared` has already checked its type.
                (Some(path), _) if column_at(&draft.schema, path).is_some() => {}
                (Some(path), _) => bail!(
                    Config,
                    "[[tables]] declares a type for {path}, but the table has reached its column limit, or the path \
                     goes through a column that is not a struct; remove the declaration, or declare that whole column \
                     as json"
                ),
                (None, Err(error)) => {
                    let advice = "the mirror needs a column of this name, so rename that one with another engine";
                    return Err(error.with_kind(Kind::Config).with_advice(advice));
                }
            }
        }
        Ok(())
    }
}

/// Returns the column at a path through structs only. The schema's own lookup also passes through lists and maps.
fn column_at<'s>(schema: &'s Schema, path: &str) -> Option<&'s NestedFieldRef> {
    let is_named =
        |field: &&NestedFieldRef| schema.name_by_field_id(field.id).is_some_and(|name| below(path, name) == Some(""));
    schema.field_by_name_case_insensitive(path).filter(is_named)
}

/// Returns a field that was dropped when the table was last written, and that this rule does not drop.
pub fn missing_drop(table: &Table, rule: &TableRule) -> Option<String> {
    let stored: Vec<String> = serde_json::from_str(table.property(DROPS)?).ok()?;
    stored.into_iter().find(|path| !rule.drops.contains(path))
}

/// Returns true if this release has ever written the table with a `drop`.
pub fn has_had_drops(table: &Table) -> bool {
    table.property(DROPS).is_some()
}

/// Returns the limits on the number of columns for a table of this format.
pub fn limits(format: Format) -> ColumnLimits {
    if format == Format::Json { ColumnLimits::JSON } else { ColumnLimits::TYPED }
}

/// Returns a draft of the table's schema, to be extended for new records.
pub fn draft_for_rows<'a>(table: &'a Table, rule: &'a TableRule) -> SchemaDraft<'a> {
    let mut draft = draft(table, rule.partition_by.as_deref().unwrap_or_default());
    draft.limits = limits(rule.format);
    draft
}

/// Returns true if the table stores only the payload of a JSON record of the form `{"schema": …, "payload": …}`.
pub fn unwraps_envelopes(table: &Table) -> bool {
    table.property(ENVELOPE) == Some("unwrap")
}

/// Returns a draft that rejects columns which conflict with the table's existing or `wanted` partitioning.
fn draft<'a>(table: &'a Table, wanted: &'a [Partitioning]) -> SchemaDraft<'a> {
    let metadata = table.metadata();
    SchemaDraft::new(metadata.current_schema(), metadata.last_column_id(), move |schema| {
        let mut parts = metadata.partition_specs_iter().flat_map(|spec| spec.fields());
        if let Some(part) =
            parts.find(|part| schema.field_id_by_name(&part.name).is_some_and(|id| id != part.source_id))
        {
            bail!(Invalid, "{}: a partition field has this name; rename it", part.name);
        }
        spec(wanted, schema).map(drop).map_err(|error| error.with_kind(Kind::Invalid))
    })
}

/// Proposes this schema, these properties and the rule's partitioning, or returns `None` if the table already has them.
/// A rule without `partition_by` leaves the partitioning unchanged.
pub fn proposal(
    table: &Table,
    rule: &TableRule,
    schema: Schema,
    mut properties: HashMap<String, String>,
) -> Result<Option<CommitProposal>> {
    let metadata = table.metadata();
    let parts =
        |spec: &PartitionSpec| spec.fields().iter().map(|field| (field.source_id, field.transform)).collect::<Vec<_>>();
    let spec = rule.partition_by.as_ref().map(|wanted| spec(wanted, &schema)).transpose()?;
    let spec = spec.filter(|spec| parts(spec) != parts(metadata.default_partition_spec()));
    let schema = Some(schema).filter(|schema| schema.as_struct() != metadata.current_schema().as_struct());
    properties.retain(|name, value| table.property(name) != Some(value));
    if schema.is_none() && spec.is_none() && properties.is_empty() {
        return Ok(None);
    }
    let mut builder =
        TableMetadata::clone(metadata).into_builder(None).set_properties(properties).map_err(iceberg_error)?;
    if let Some(schema) = schema {
        builder = builder.add_current_schema(schema).map_err(iceberg_error)?;
    }
    if let Some(spec) = spec {
        // Leave the partition field ids to the metadata builder, because the table's earlier specs have used some ids.
        let fields = spec
            .fields()
            .iter()
            .map(|field| iceberg::spec::UnboundPartitionField { field_id: None, ..field.clone().into_unbound() });
        builder = builder
            .add_default_partition_spec(
                iceberg::spec::UnboundPartitionSpec::builder()
                    .add_partition_fields(fields)
                    .map_err(iceberg_error)?
                    .build(),
            )
            .map_err(iceberg_error)?;
    }
    let mut built = builder.build().map_err(iceberg_error)?;
    for update in &mut built.changes {
        if let TableUpdate::AddSpec { spec } = update {
            *spec = PartitionSpec::clone(built.metadata.default_partition_spec()).into_unbound();
        }
    }
    let requirements = vec![
        TableRequirement::UuidMatch { uuid: metadata.uuid() },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() },
        TableRequirement::DefaultSpecIdMatch { default_spec_id: metadata.default_partition_spec_id() },
        TableRequirement::LastAssignedPartitionIdMatch { last_assigned_partition_id: metadata.last_partition_id() },
    ];
    // If this commit sets the initial progress, require an unchanged main branch. Otherwise it could overwrite the
    // progress that another mirror has just committed.
    let sets_progress = table.property(PROGRESS).is_none();
    Ok(Some(CommitProposal::new(
        requirements.into_iter().chain(table.unchanged_requirements().pop().filter(|_| sets_progress)).collect(),
        built.changes,
    )))
}
