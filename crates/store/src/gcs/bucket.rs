//! Reads the settings of a GCS bucket that affect the archive.

use http::Method;
use serde_json::Value;

use super::{GcsStore, parse_json};
use crate::{
    BucketReview, BucketRisk,
    bucket_rules::{affects_archive, covers_segments},
    rest,
};

/// The file name extensions of the archive's objects.
const ARCHIVE_SUFFIXES: [&str; 7] = [".log", ".meta", ".live", ".gone", ".json", ".json.zst", ".zst"];
const SECONDS_PER_DAY: u64 = 86_400;

pub async fn review(gcs: &GcsStore) -> BucketReview {
    let url = rest::url(&gcs.endpoint, ["storage", "v1", "b", &gcs.bucket], &[]);
    let read = gcs.retry_policy.retry(|| async { parse_json(gcs.send_empty(Method::GET, &url).await?).await }).await;
    let mut review = BucketReview::default();
    if let Some(bucket) = review.record("lifecycle rules, versioning and soft delete", read) {
        review.risks = risks(&bucket, &gcs.prefix);
    }
    review
}

fn risks(bucket: &Value, store_prefix: &str) -> Vec<BucketRisk> {
    let mut risks = Vec::new();
    let mut expires_versions = false;
    for (rule, number) in bucket["lifecycle"]["rule"].as_array().into_iter().flatten().zip(1..) {
        let condition = &rule["condition"];
        let any_prefix = |matches: fn(&str, &str) -> bool| {
            let matches = |prefix: &Value| matches(prefix.as_str().unwrap_or_default(), store_prefix);
            condition["matchesPrefix"].as_array().is_none_or(|prefixes| prefixes.iter().any(matches))
        };
        let is_foreign = |suffix: &Value| {
            suffix.as_str().is_some_and(|suffix| suffix.starts_with('.') && !ARCHIVE_SUFFIXES.contains(&suffix))
        };
        let applies = any_prefix(affects_archive)
            && condition["matchesSuffix"].as_array().is_none_or(|suffixes| !suffixes.iter().all(is_foreign))
            // coldlog sets no custom time.
            && ["customTimeBefore", "daysSinceCustomTime"].iter().all(|name| condition[name].is_null());
        if applies && rule["action"]["type"] == "Delete" {
            let is_for_old_versions = condition["isLive"] == false
                || condition["numNewerVersions"].as_u64() > Some(0)
                || ["daysSinceNoncurrentTime", "noncurrentTimeBefore"].iter().any(|name| !condition[name].is_null());
            expires_versions |= is_for_old_versions && any_prefix(covers_segments);
            risks.extend((!is_for_old_versions).then(|| BucketRisk::Deletes(format!("number {number}"))));
        }
    }
    risks.extend((bucket["versioning"]["enabled"] == true && !expires_versions).then_some(BucketRisk::KeepsVersions));
    let seconds = bucket["softDeletePolicy"]["retentionDurationSeconds"].as_str().and_then(|text| text.parse().ok());
    risks.extend(
        seconds
            .filter(|seconds| *seconds > 0)
            .map(|seconds: u64| BucketRisk::SoftDeletes(seconds.div_ceil(SECONDS_PER_DAY))),
    );
    risks.extend(bucket["retentionPolicy"].is_object().then_some(BucketRisk::RetentionPolicy));
    let class = bucket["storageClass"].as_str().filter(|class| ["NEARLINE", "COLDLINE", "ARCHIVE"].contains(class));
    risks.extend(class.map(|class| BucketRisk::ColdClass(class.into())));
    risks
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// fake-gcs-server stores none of these settings.
    #[test]
    fn each_setting_that_affects_the_archive_is_found() {
        let delete = |condition| json!({ "action": { "type": "Delete" }, "condition": condition });
        let mut bucket = json!({
            "storageClass": "STANDARD", "versioning": { "enabled": true },
            "softDeletePolicy": { "retentionDurationSeconds": "0" },
            "lifecycle": { "rule": [delete(json!({ "age": 1, "matchesPrefix": ["prod/uploads/"] })), delete(json!({ "isLive": false }))] },
        });
        assert_eq!(risks(&bucket, "prod/"), []);
        bucket["lifecycle"]["rule"][0] = delete(json!({ "age": 1, "matchesSuffix": [".tmp"] }));
        assert_eq!(risks(&bucket, "prod/"), []);
        bucket["lifecycle"]["rule"][1] = delete(json!({ "age": 30 }));
        bucket["softDeletePolicy"]["retentionDurationSeconds"] = json!("604800");
        bucket["retentionPolicy"] = json!({ "retentionPeriod": "60" });
        bucket["storageClass"] = json!("NEARLINE");
        use BucketRisk::*;
        let expected =
            [Deletes("number 2".into()), KeepsVersions, SoftDeletes(7), RetentionPolicy, ColdClass("NEARLINE".into())];
        assert_eq!(risks(&bucket, "prod/"), expected);
    }
}
