//! Reads the settings of an S3 bucket that affect the archive.

use aws_sdk_s3::{
    error::ProvideErrorMetadata,
    types::{
        BucketVersioningStatus, ExpirationStatus, IntelligentTieringConfiguration, IntelligentTieringStatus,
        LifecycleRule,
    },
};

use super::{S3Store, error::s3_error};
use crate::{
    BucketReview, BucketRisk,
    bucket_rules::{affects_archive, covers_segments},
};

pub async fn review(s3: &S3Store) -> BucketReview {
    let mut review = BucketReview::default();
    let read_rules = || async {
        match s3.client.get_bucket_lifecycle_configuration().bucket(&*s3.bucket).send().await {
            Err(error) if error.code() == Some("NoSuchLifecycleConfiguration") => Ok(Vec::new()),
            reply => Ok(reply.map_err(s3_error)?.rules.unwrap_or_default()),
        }
    };
    let rules = review.record("lifecycle rules", s3.retry_policy.retry(read_rules).await);
    let are_rules_known = rules.is_some();
    let mut rules = rules.unwrap_or_default();
    rules.retain(|rule| prefix_of(rule).is_some_and(|prefix| affects_archive(prefix, &s3.prefix)));
    review.risks.extend(rules.iter().filter_map(risk_of));

    let read_versioning =
        || async { s3.client.get_bucket_versioning().bucket(&*s3.bucket).send().await.map_err(s3_error) };
    let versioning = review.record("versioning", s3.retry_policy.retry(read_versioning).await);
    if versioning.is_some_and(|versioning| versioning.status == Some(BucketVersioningStatus::Enabled))
        && are_rules_known
        && !rules.iter().any(|rule| {
            rule.noncurrent_version_expiration.is_some()
                && prefix_of(rule).is_some_and(|prefix| covers_segments(prefix, &s3.prefix))
        })
    {
        review.risks.push(BucketRisk::KeepsVersions);
    }

    // Only objects of this class are moved to its archive tiers.
    let is_tiered = |class: &str| class == "INTELLIGENT_TIERING";
    if s3.settings.storage_class.is_some_and(is_tiered) || rules.iter().flat_map(transition_classes).any(is_tiered) {
        let request = s3.client.list_bucket_intelligent_tiering_configurations().bucket(&*s3.bucket);
        let read = s3.retry_policy.retry(|| async { request.clone().send().await.map_err(s3_error) }).await;
        let found = review.record("archive tiers", read).and_then(|reply| reply.intelligent_tiering_configuration_list);
        let freezing = found.into_iter().flatten().filter(|tiers| freezes(tiers, &s3.prefix));
        review.risks.extend(freezing.map(|tiers| BucketRisk::Freezes(tiers.id)));
    }
    review
}

/// Returns the prefix that a rule applies to. A rule that selects objects by tag has none, because coldlog sets no tags.
fn prefix_of(rule: &LifecycleRule) -> Option<&str> {
    let filter = rule.filter();
    let all_of = filter.and_then(|filter| filter.and());
    let has_tags =
        filter.is_some_and(|filter| filter.tag.is_some()) || all_of.is_some_and(|all| !all.tags().is_empty());
    #[expect(deprecated, reason = "older rules have their prefix outside the filter")]
    let prefix = filter.and_then(|filter| filter.prefix()).or(all_of.and_then(|all| all.prefix())).or(rule.prefix());
    (rule.status == ExpirationStatus::Enabled && !has_tags).then(|| prefix.unwrap_or_default())
}

fn transition_classes(rule: &LifecycleRule) -> impl Iterator<Item = &str> {
    rule.transitions().iter().filter_map(|transition| Some(transition.storage_class()?.as_str()))
}

fn risk_of(rule: &LifecycleRule) -> Option<BucketRisk> {
    let name = rule.id().unwrap_or("with no id").to_owned();
    if rule
        .expiration()
        .is_some_and(|expiration| expiration.days.is_some_and(|days| days > 0) || expiration.date.is_some())
    {
        return Some(BucketRisk::Deletes(name));
    }
    transition_classes(rule)
        .any(|class| ["GLACIER", "DEEP_ARCHIVE"].contains(&class))
        .then_some(BucketRisk::Freezes(name))
}

fn freezes(tiers: &IntelligentTieringConfiguration, store_prefix: &str) -> bool {
    let filter = tiers.filter();
    let all_of = filter.and_then(|filter| filter.and());
    let has_tags =
        filter.is_some_and(|filter| filter.tag.is_some()) || all_of.is_some_and(|all| !all.tags().is_empty());
    let prefix = filter.and_then(|filter| filter.prefix()).or(all_of.and_then(|all| all.prefix()));
    tiers.status == IntelligentTieringStatus::Enabled
        && !has_tags
        && affects_archive(prefix.unwrap_or_default(), store_prefix)
}

#[cfg(test)]
mod tests {
    use aws_sdk_s3::types::{Transition, TransitionStorageClass};

    use super::*;

    /// MinIO has no such classes, so tests/it/doctor_stores.rs cannot cover this.
    #[test]
    fn only_a_class_that_needs_a_restore_freezes_the_archive() {
        for (class, is_frozen) in [("GLACIER", true), ("DEEP_ARCHIVE", true), ("GLACIER_IR", false)] {
            let transition = Transition::builder().storage_class(TransitionStorageClass::from(class)).build();
            let rule = LifecycleRule::builder().id("cold").status(ExpirationStatus::Enabled).transitions(transition);
            assert_eq!(risk_of(&rule.build().unwrap()), is_frozen.then(|| BucketRisk::Freezes("cold".into())));
        }
    }
}
