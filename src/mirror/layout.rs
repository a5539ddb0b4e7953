//! Makes a table, and keeps its columns, partitioning and properties as its rule says.

use std::{collections::HashMap, sync::Arc};

use iceberg::{
    TableRequirement, TableUpdate,
    spec::{PartitionSpec, Schema, TableMetadata},
};

use super::{
    Lake, TableName,
    catalog::{NewTable, Proposal},
    partitioning::{Partitioning, spec},
    progress::{PROGRESS, Progress},
    rows::{Columns, Fields, Value, evolve::Draft, nest, transform},
    settings::{Format, HISTORY_AGE_MS, HISTORY_LEAST, TARGET_FILE_BYTES, TableRule},
    table::Table,
};
use crate::error::{About, Kind, Result, bail};

/// What the table's rows are decoded from, or `errors`.
pub const FORMAT: &str = "coldlog.format";
/// The topic that gave the table its name.
const NAMED_FOR: &str = "coldlog.named-for";

const DEFAULTS: [(&str, &str); 6] = [
    (TARGET_FILE_BYTES, "134217728"),
    (HISTORY_AGE_MS, "604800000"),
    (HISTORY_LEAST, "5"),
    ("write.parquet.compression-codec", "zstd"),
    ("write.metadata.delete-after-commit.enabled", "true"),
    ("write.metadata.previous-versions-max", "20"),
];

pub struct Layout<'a> {
    pub name: TableName,
    pub rule: &'a TableRule,
    pub format: &'static str,
    pub named_for: Option<&'a str>,
    /// A sample of those that it has whatever the records hold.
    pub columns: Fields<'static>,
}

impl Layout<'_> {
    pub fn open(&self, lake: &Arc<Lake>) -> Result<Table> {
        let mut table = Table::load_or_create(lake, &self.name, || self.new_table().about(&self.name))?;
        Progress::of(&table)?;
        for (property, wanted) in self.marks() {
            if let Some(found) = table.property(property).filter(|found| *found != wanted) {
                bail!(
                    Config,
                    "{} has {property} = {found}, not {wanted}; name another table in [[tables]], or change that property",
                    self.name
                );
            }
        }
        table.commit(|table| {
            let mut draft = draft(table, &[]);
            for rename in self.rule.renames.iter().filter(|rename| !rename.path.starts_with("kafka_")) {
                if draft.schema.field_by_name_case_insensitive(&rename.new_path()).is_none() {
                    draft.rename(&rename.path, &rename.name)?;
                }
            }
            self.absorb(&mut draft).about(&self.name)?;
            let mut properties = self.properties();
            properties
                .extend(table.property(PROGRESS).is_none().then(|| (PROGRESS.into(), Progress::default().encode())));
            proposal(table, self.rule, draft.schema, properties)
        })?;
        Ok(table)
    }

    fn marks(&self) -> impl Iterator<Item = (&str, &str)> {
        [(FORMAT, self.format)].into_iter().chain(self.named_for.map(|topic| (NAMED_FOR, topic)))
    }

    fn properties(&self) -> HashMap<String, String> {
        self.marks().map(|(name, value)| (name.into(), value.into())).chain(self.rule.properties.clone()).collect()
    }

    fn new_table(&self) -> Result<NewTable> {
        let mut draft = Draft::new(&Schema::builder().build()?, 0, |_| Ok(()));
        self.absorb(&mut draft)?;
        let by_day = [Partitioning::by_day(self.rule.event_time.as_deref().unwrap_or(transform::TIMESTAMP))];
        let spec = spec(self.rule.partition_by.as_deref().unwrap_or(&by_day), &draft.schema)?;
        let defaults = DEFAULTS.map(|(name, value)| (name.into(), value.into()));
        let properties =
            defaults.into_iter().chain([(PROGRESS.into(), Progress::default().encode())]).chain(self.properties());
        Ok(NewTable { schema: draft.schema, spec, properties: properties.collect() })
    }

    fn absorb(&self, draft: &mut Draft) -> Result<()> {
        // JSON has no type for a time, so what is partitioned by one is taken to be one.
        let is_inferred = |column: &&String| {
            self.rule.format == Format::Json
                && !self.rule.declared.iter().any(|(path, _)| path.eq_ignore_ascii_case(column))
        };
        let by_time = self.rule.partition_by.iter().flatten().filter(|part| part.is_by_time()).map(|part| &part.column);
        let times = self.rule.event_time.iter().chain(by_time.filter(is_inferred));
        let event_time =
            times.filter(|path| *path != transform::TIMESTAMP).map(|path| nest(path, Value::Timestamptz(1)));
        let declared = self.rule.declared.iter().map(|(path, sample)| nest(path, sample.clone()));
        let wanted = [self.columns.clone()].into_iter().chain(event_time.chain(declared).map(|field| vec![field]));
        for fields in wanted {
            let row = transform::without_dropped(self.rule, Value::Struct(fields));
            let fitted = draft.absorb_sample(&row).and_then(|()| Columns::new(&draft.schema)?.push(&row));
            fitted
                .about(
                    "a column is not of the type that it should be, and Iceberg cannot change it; `rename` the field",
                )
                .map_err(|error| error.recast(Kind::Config))?;
        }
        Ok(())
    }
}

/// It refuses a column that the table's partitioning, present or `wanted`, could not live with.
pub fn draft<'a>(table: &'a Table, wanted: &'a [Partitioning]) -> Draft<'a> {
    let metadata = table.metadata();
    Draft::new(metadata.current_schema(), metadata.last_column_id(), move |schema| {
        let mut parts = metadata.partition_specs_iter().flat_map(|spec| spec.fields());
        if let Some(part) =
            parts.find(|part| schema.field_id_by_name(&part.name).is_some_and(|id| id != part.source_id))
        {
            bail!(Invalid, "{}: a partition field has this name; rename it", part.name);
        }
        spec(wanted, schema).map(drop).map_err(|error| error.recast(Kind::Invalid))
    })
}

/// None if the table is like that already. Without `partition_by`, its partitioning is left to whoever changes it.
pub fn proposal(
    table: &Table,
    rule: &TableRule,
    schema: Schema,
    mut properties: HashMap<String, String>,
) -> Result<Option<Proposal>> {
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
    let mut builder = TableMetadata::clone(metadata).into_builder(None).set_properties(properties)?;
    if let Some(schema) = schema {
        builder = builder.add_current_schema(schema)?;
    }
    if let Some(spec) = spec {
        // Ids are the table's to give, since its earlier specs have used some.
        let fields = spec
            .fields()
            .iter()
            .map(|field| iceberg::spec::UnboundPartitionField { field_id: None, ..field.clone().into_unbound() });
        builder = builder.add_default_partition_spec(
            iceberg::spec::UnboundPartitionSpec::builder().add_partition_fields(fields)?.build(),
        )?;
    }
    let mut built = builder.build()?;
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
    // The first progress must not replace one that another mirror has just committed.
    let sets_progress = table.property(PROGRESS).is_none();
    Ok(Some(Proposal::new(
        requirements.into_iter().chain(table.fence().pop().filter(|_| sets_progress)).collect(),
        built.changes,
    )))
}
