//! Maintains `metadata/version-hint.text`, which lets DuckDB and PyIceberg open a table's directory without a catalog.
//!
//! The hint is the name of the current metadata file without its extension. It is written only after a commit, so it
//! never exposes uncommitted rows.
//!
//! The write is unconditional, so a slow writer can overwrite a newer hint. Each writer therefore checks the catalog
//! after its write, and writes again if the table has changed. The last writer thus leaves the current version.
//! `repair` corrects the hint after a crash, a lost reply or another engine's commit.

use coldlog_common::error::{Kind, Result};

use super::{Catalog, Commit, TableName, TableVersion, parallel};

const KEY: &str = "metadata/version-hint.text";
/// The limit on writes of the hint in one update. If the table is still changing after that, the writer that is
/// changing it will update the hint.
const MAX_WRITES: usize = 5;

/// Updates the hints of the committed tables. A failure is only logged, since the commit has taken effect.
pub fn write_after_commit(catalog: &dyn Catalog, commits: &[Commit], versions: &[TableVersion]) {
    let tables: Vec<_> = commits.iter().zip(versions).collect();
    parallel::map(&tables, |(commit, version)| {
        if let Err(error) = write(catalog, commit.name, version, version.metadata_file.clone()) {
            tracing::warn!(%error, "cannot update the version hint of {}", commit.name);
        }
    });
}

/// Rewrites a missing or outdated hint. Fails only if an outdated hint remains, since readers would silently get old
/// rows.
pub fn repair(catalog: &dyn Catalog, name: &TableName, version: &TableVersion) -> Result<()> {
    let Some(wanted) = text_for(version, version.metadata_file.as_deref()) else { return Ok(()) };
    // `version` may be older than the hint, so ask the catalog for the current metadata file.
    let write_current = || write(catalog, name, version, catalog.metadata_file(name)?);
    match version.files.read(&version.files.path(KEY)) {
        Ok(found) if found == wanted => Ok(()),
        Ok(_) => write_current().map_err(|error| {
            let advice = "let the mirror overwrite that file, since readers that open the directory get old rows";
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
    for _ in 0..MAX_WRITES {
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

/// Returns the hint's contents, or `None` if coldlog should write no hint or no hint can name the file.
fn text_for(version: &TableVersion, metadata_file: Option<&str>) -> Option<String> {
    if version.is_in_nessie() || version.files.is_in_table_bucket() {
        return None;
    }
    let key = version.files.key(metadata_file?).ok()?;
    let stem = key.strip_prefix("metadata/")?.strip_suffix(".metadata.json")?;
    // Hadoop's catalog names its files like this, and needs its own hint to stay a number.
    let is_hadoop_name = stem.strip_prefix('v').is_some_and(|rest| rest.trim_end_matches(".gz").parse::<u64>().is_ok());
    (!is_hadoop_name && !stem.contains('/')).then(|| stem.into())
}
