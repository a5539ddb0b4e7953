//! Runs the conformance suite on a store, under a scratch prefix that is removed afterwards.

use coldlog_common::{error::Result, runtime, runtime::blocking};
use coldlog_store::{Location, StoreSettings, conformance};

use super::{Finding, remedy};

/// Runs each check, and reports its finding at once, because the suite takes a while.
pub async fn check(
    subject: &str,
    settings: &StoreSettings,
    report: &mut impl FnMut(Vec<Finding>) -> Result<()>,
) -> Result<()> {
    let location = settings.location.clone().join(&format!("conformance-{:016x}/", runtime::random()));
    let store = coldlog_store::open(&StoreSettings { location: location.clone(), ..settings.clone() }).await?;
    let subject = &format!("conformance of {subject}, in {store}");
    let finding = |check, outcome: Result<()>| match outcome {
        Ok(()) => vec![Finding::ok(subject, check, "as coldlog requires")],
        Err(error) => vec![Finding::failed(subject, check, &error, remedy::for_store(check, &error))],
    };
    if let Err(error) = store.create_root().await {
        return report(finding("scratch prefix", Err(error)));
    }
    for check in conformance::checks_for(&location) {
        report(finding(check.name, check.run(&*store).await))?;
    }
    let removed = match location {
        Location::Directory(path) => blocking(move || Ok(std::fs::remove_dir_all(path)?)).await,
        _ => conformance::delete_everything(&*store).await,
    };
    report(finding("clean-up", removed))
}
