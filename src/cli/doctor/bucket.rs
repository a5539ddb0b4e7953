//! Reports the settings of a store's bucket that would delete the archive, make it unreadable, or raise its cost.

use coldlog_common::error::{Error, Kind};
use coldlog_store::{BucketReview, BucketRisk, Store};

use super::Finding;

const CHECK: &str = "bucket rules";

pub async fn check(subject: &str, store: &dyn Store) -> Vec<Finding> {
    let BucketReview { checked, unreadable, risks } = store.review_bucket().await;
    let mut findings: Vec<Finding> = risks.iter().map(|risk| describe(subject, risk)).collect();
    if findings.is_empty() && !checked.is_empty() {
        findings.push(Finding::ok(
            subject,
            CHECK,
            format!("nothing in its {} affects the archive", checked.join(" or ")),
        ));
    }
    // A sidecar needs no permission to read these settings, so their absence is no failure.
    findings.extend(unreadable.iter().map(|(kind, error)| {
        let remedy = "make sure yourself that no rule deletes the archive's objects or moves them to an offline class";
        Finding::warning(subject, CHECK, format!("cannot read the bucket's {kind}: {error}"), remedy)
    }));
    findings
}

fn describe(subject: &str, risk: &BucketRisk) -> Finding {
    let failed = |detail: String, remedy| Finding::failed(subject, CHECK, &Error::new(Kind::Refused, detail), remedy);
    let warning = |detail: String, remedy| Finding::warning(subject, CHECK, detail, remedy);
    match risk {
        BucketRisk::Deletes(rule) => failed(
            format!("the lifecycle rule {rule} deletes objects of the archive"),
            "remove the rule or limit it to another prefix, and let the topics' retention delete old data",
        ),
        BucketRisk::Freezes(rule) => failed(
            format!("the rule {rule} moves objects of the archive to a class that cannot be read without a restore"),
            "remove the rule, or have it move objects to GLACIER_IR",
        ),
        BucketRisk::RetentionPolicy => failed(
            "the bucket's retention policy refuses deletes and overwrites, such as those of heartbeats".into(),
            "use a bucket without a retention policy",
        ),
        BucketRisk::KeepsVersions => warning(
            "versioning keeps and bills every deleted segment and every heartbeat forever".into(),
            "add a lifecycle rule that expires noncurrent versions",
        ),
        BucketRisk::SoftDeletes(days) => warning(
            format!("soft delete keeps and bills every deleted segment for {days} more days"),
            "turn it off, unless you want it as a protection against mistaken deletes",
        ),
        BucketRisk::ColdClass(class) => warning(
            format!("the default storage class, {class}, bills each heartbeat for at least 30 days"),
            "make STANDARD the default, and move the prefix data/ to the colder class with a lifecycle rule",
        ),
    }
}
