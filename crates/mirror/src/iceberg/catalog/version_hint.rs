//! Keeps `metadata/version-hint.text`, by which DuckDB and PyIceberg open a table from its folder with no catalog.
//!
//! The hint is the name of the current metadata file without its ending. It is written only after a commit, so it never
//! shows uncommitted rows. Stores have no conditional write, so a slow writer can replace a newer hint. Each writer
//! therefore asks the catalog again after its write, and writes again if the table has moved. Whoever writes last leaves
//! the current version. `repair` covers a crash, a lost reply and another engine's commit.

use coldlog_common::error::{Kind, Result};

use super::{Catalog, Commit, TableName, TableVersion, parallel};

const KEY: &str = "metadata/version-hint.text";
/// A table that moves faster than this has a writer that will write the hint next.
const MOST_WRITES: usize = 5;

/// A failure is only logged, since the commit has taken effect.
pub fn write_after_commit(catalog: &dyn Catalog, commits: &[Commit], versions: &[TableVersion]) {
    let tables: Vec<_> = commits.iter().zip(versions).collect();
    parallel::map(&tables, |(commit, version)| {
        if let Err(error) = write(catalog, commit.name, version, version.metadata_file.clone()) {
            tracing::warn!(%error, "cannot update the version hint of {}", commit.name);
        }
    });
}

/// Fails only if an outdated hint stays, since readers would then get old rows and no error.
pub fn repair(catalog: &dyn Catalog, name: &TableName, version: &TableVersion) -> Result<()> {
    let Some(wanted) = text_for(version, version.metadata_file.as_deref()) else { return Ok(()) };
    // `version` may be older than the hint.
    let write_current = || write(catalog, name, version, catalog.metadata_file(name)?);
    match version.files.read(&version.files.path(KEY)) {
        Ok(found) if found == wanted => Ok(()),
        Ok(_) => write_current().map_err(|error| {
            let advice = "let the mirror overwrite that file, since readers that open the folder get old rows";
            error.context("cannot update the version hint").with_advice(advice)
        }),
        Err(error) => {
            let outcome = if error.kind == Kind::NotFound { write_current() } else { Err(error) };
            if let Err(error) = outcome {
                tracing::warn!(%error, "cannot write the version hint of {name}");
            }
            Ok(())
        }
    }
}

fn write(catalog: &dyn Catalog, name: &TableName, version: &TableVersion, mut file: Option<String>) -> Result<()> {
    for _ in 0..MOST_WRITES {
        let Some(text) = text_for(version, file.as_deref()) else { break };
        version.files.put(&version.files.path(KEY), text.into())?;
        let current = catalog.metadata_file(name)?;
        if current == file {
            break;
        }
        file = current;
    }
    Ok(())
}

/// Returns `None` if the table should have no hint of ours, or if no hint can name the file.
fn text_for(version: &TableVersion, metadata_file: Option<&str>) -> Option<String> {
    if version.is_in_nessie() || version.files.is_in_table_bucket() {
        return None;
    }
    let key = version.files.key(metadata_file?).ok()?;
    let stem = key.strip_prefix("metadata/")?.strip_suffix(".metadata.json")?;
    // Hadoop's catalog names its files like this, and needs its own hint to stay a number.
    let is_hadoops = stem.strip_prefix('v').is_some_and(|rest| rest.trim_end_matches(".gz").parse::<u64>().is_ok());
    (!is_hadoops && !stem.contains('/')).then(|| stem.into())
}
