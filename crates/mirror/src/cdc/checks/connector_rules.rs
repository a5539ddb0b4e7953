//! Finds connector and publication settings that would make every mirrored table incorrect.

use super::{
    catalog::{FILTER_LISTS, SourceCatalog},
    connector::Connector,
    postgres::identifier,
    problem::Problem,
};
use crate::cdc::changelog::toast::PLACEHOLDER;

/// Returns a problem if the other checks cannot evaluate this kind of connector.
pub fn unsupported(connector: &Connector) -> Option<Problem> {
    let name = &connector.name;
    if !connector.get("connector.class").is_some_and(|class| class.trim_end_matches("Connector").ends_with("Postgres"))
    {
        return Some(Problem::new(
            format!(
                "the connector {name} is not a Debezium PostgreSQL connector, and the mirror supports no other kind"
            ),
            "mirror its topics with --format json or --format avro",
        ));
    }
    // The mirror evaluates these regular expressions in PostgreSQL, which rejects the following Java syntax or gives it
    // another meaning.
    for list in FILTER_LISTS.into_iter().chain(["message.key.columns"]) {
        let value = connector.get(list).unwrap_or_default();
        if let Some(part) = ["(?i", r"\Q", r"\p", r"\P", r"\b", r"\B"].into_iter().find(|part| value.contains(part)) {
            let cause = format!("the connector {name} has {part} in {list}, which the mirror cannot match");
            return Some(Problem::new(cause, "write the expression without it"));
        }
    }
    (!connector.is("plugin.name", "pgoutput")).then(|| {
        Problem::new(
            format!("the connector {name} does not use pgoutput, and other plugins send no truncations"),
            "set `plugin.name=pgoutput` and a new slot.name",
        )
    })
}

/// Returns a problem if the database lacks the connector's replication slot or publication.
pub fn missing_slot_or_publication(connector: &Connector, catalog: &SourceCatalog) -> Option<Problem> {
    let missing = match &catalog.publication {
        _ if !catalog.has_slot => format!("replication slot {}", connector.slot()),
        None => format!("publication {}", connector.publication()),
        Some(_) => return None,
    };
    Some(Problem::new(
        format!("the database has no {missing}, which the connector {} reads", connector.name),
        "start the connector, or point [sources.database] at the server and database that it reads",
    ))
}

/// Returns a problem if the connector has failed. The events that it already sent are valid, so mirroring continues.
pub fn failure(connector: &Connector) -> Option<Problem> {
    let cause = connector.failure.as_ref()?;
    let remedy = match &connector.failed_array {
        _ if cause.contains("Decimal") || cause.contains("of type numeric") => {
            "for a numeric that is NaN, infinite or very large, set `decimal.handling.mode=string`".into()
        }
        Some(column) => format!(
            "for an array of arrays, which Debezium cannot send, add {column} to column.exclude.list and restart it"
        ),
        None => "fix the cause and restart the connector".into(),
    };
    Some(Problem::new(format!("the connector {} has failed, so no changes arrive ({cause})", connector.name), remedy))
}

/// Returns the settings of the connector and its publication that lose or alter changes.
pub fn problems(connector: &Connector, catalog: &SourceCatalog) -> Vec<Problem> {
    let is_set = |name: &str| connector.get(name).is_some();
    let is_other_than = |name: &str, value: &str| is_set(name) && !connector.is(name, value);
    let settings = [
        (
            !connector.is("skipped.operations", "none"),
            "skips truncations or other operations",
            "set `skipped.operations=none`",
        ),
        (is_set("transforms"), "has transforms, which can change or remove events", "remove `transforms`"),
        (
            is_set("snapshot.include.collection.list"),
            "leaves tables out of its snapshots",
            "remove `snapshot.include.collection.list`",
        ),
        (
            is_set("snapshot.select.statement.overrides"),
            "takes snapshots with queries that may leave out rows",
            "remove `snapshot.select.statement.overrides`",
        ),
        (connector.is("snapshot.mode", "initial_only"), "sends no changes", "set `snapshot.mode=when_needed`"),
        (
            ["when_needed", "initial", "always", "initial_only"]
                .iter()
                .all(|mode| is_other_than("snapshot.mode", mode)),
            "takes no snapshot when it starts from a new slot, and so loses the changes before that",
            "set `snapshot.mode=when_needed`",
        ),
        (is_other_than("errors.tolerance", "none"), "skips records that it cannot send", "set `errors.tolerance=none`"),
        (
            is_other_than("event.processing.failure.handling.mode", "fail"),
            "skips changes that it cannot process",
            "set `event.processing.failure.handling.mode=fail`",
        ),
        (
            connector.get("unavailable.value.placeholder").is_some_and(|text| text != PLACEHOLDER),
            "marks unchanged values with a text that the mirror would store",
            "remove `unavailable.value.placeholder`",
        ),
    ];
    let problem =
        |(_, cause, remedy)| Problem::of_all_tables(format!("the connector {} {cause}", connector.name), remedy);
    let mut problems: Vec<Problem> = settings.into_iter().filter(|(is_wrong, ..)| *is_wrong).map(problem).collect();
    if !connector.is("event.converting.failure.handling.mode", "fail") {
        problems.push(Problem::new(
            format!("the connector {} sends null for a value that it cannot convert", connector.name),
            "set `event.converting.failure.handling.mode=fail`",
        ));
    }
    for list in ["message.prefix.include.list", "message.prefix.exclude.list"].into_iter().filter(|list| is_set(list)) {
        let cause = format!("the connector {} may leave out the message that a table was dropped", connector.name);
        problems.push(Problem::of_all_tables(cause, &format!("remove `{list}`")));
    }
    if catalog.publication.as_ref().is_some_and(|it| !(it.pubinsert && it.pubupdate && it.pubdelete && it.pubtruncate))
    {
        let name = connector.publication();
        problems.push(Problem::of_all_tables(
            format!("the publication {name} leaves out some kinds of change"),
            &format!("first make sure that every table in it has a primary key or a replica identity, without which PostgreSQL \
                would refuse its updates, and then run `ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate')`", identifier(name)),
        ));
    }
    problems
}
