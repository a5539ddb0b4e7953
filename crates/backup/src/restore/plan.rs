//! Builds the request for a restore, and checks that it can be carried out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Result, bail},
    runtime,
};
use coldlog_core::{
    backup::GroupOffsets,
    cluster_restore::{RestoreRequest, Restores, TopicRestore},
    index::{Archive, Index},
    node::Node,
    policy::Pattern,
    read::Reader,
};
use coldlog_format::kafka::{ClusterId, PartitionId, Uuid};
use coldlog_kafka_client::KafkaClient;
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    PARALLEL_PARTITIONS, clusters, format_time,
    placement::Placement,
    point::{self, Cut, Point},
    source::Source,
    topic_plan::Planner,
};
use crate::{context::any_broker, members::is_selected};

/// What to restore.
pub struct RestoreOptions {
    /// The topics. With none, all topics are restored.
    pub patterns: Vec<Pattern>,
    /// The URL of another archive to restore from.
    pub from: Option<String>,
    /// The latest time to restore.
    pub until_ms: Option<i64>,
    /// True to start a partition after its last gap, instead of failing.
    pub skips_gaps: bool,
}

/// A restore that is ready to run.
pub struct Plan {
    /// What the restore does.
    pub request: RestoreRequest,
    /// True if an earlier command began this restore.
    pub is_resumed: bool,
    /// The cluster that loses the archive to the new one.
    pub former_owner: Option<ClusterId>,
    /// The reason why the restore may split a transaction.
    pub doubt: Option<String>,
    /// True if tiered history is downloaded, because a broker uses Kafka's own metadata manager.
    pub downloads_history: bool,
}

impl RestoreOptions {
    fn arguments(&self) -> Vec<String> {
        let mut arguments: Vec<String> = self.patterns.iter().map(|pattern| pattern.as_str().into()).collect();
        arguments.sort();
        arguments.extend(self.from.iter().map(|url| format!("--from {url}")));
        arguments.extend(self.until_ms.map(|ms| format!("--until {}", format_time(ms))));
        arguments
    }
}

/// Plans a restore, or returns the one that an earlier command left unfinished. Nothing is changed.
pub async fn plan(node: &Node, client: &KafkaClient, options: &RestoreOptions) -> Result<Plan> {
    let archive = &node.archive;
    let target = client.layout().await?;
    if let Some(request) = Restores(archive).open_for(&target.id).await? {
        if request.arguments != options.arguments() {
            bail!(
                Refused,
                "a restore into this cluster is unfinished. Resume it with the same arguments ({}), or drop it with \
                 --abandon",
                if request.arguments.is_empty() { "none".into() } else { request.arguments.join(" ") }
            );
        }
        return Ok(Plan { request, is_resumed: true, former_owner: None, doubt: None, downloads_history: false });
    }
    let source_archive = archive.or_other(options.from.as_deref()).await?;
    let former_owner = check_owner(archive, &source_archive, &target.id).await?;
    let index = Index::with_bundles(source_archive.clone());
    let source = Source::load(&index, &node.reader, &target, &options.patterns, options.until_ms).await?;
    let existing: Vec<&str> = source
        .topics
        .iter()
        .map(|it| &it.name)
        .filter(|it| target.topics.contains_key(it))
        .map(|it| it.as_str())
        .collect();
    if !existing.is_empty() {
        bail!(
            Conflict,
            "the cluster already has {}, and a restore never replaces a topic. If an earlier restore brought them \
             back, nothing is left to do. Otherwise name only the topics that are missing",
            existing.join(", ")
        );
    }
    let check_former = async {
        match &former_owner {
            Some(owner) => clusters::check_gone(archive, owner).await,
            None => Ok(()),
        }
    };
    let (sidecars, (), point, facts) = tokio::try_join!(
        clusters::target_sidecars(archive, &target),
        check_former,
        point::choose(&node.reader, &source, options.until_ms),
        source_archive.admission.list_facts()
    )?;
    if options.until_ms.is_none() {
        check_not_incomplete_copy(&index, &source, &point, &options.patterns).await?;
    }
    let can_attach = sidecars.values().all(|it| it.membership.as_ref().is_some_and(|it| it.has_metadata_manager));
    let lacks_some_key = facts.has_key_besides(&archive.setup.current().keys);
    let planner = Planner { node, options, sidecars, can_attach, lacks_some_key };

    let mut losses = source.losses.clone();
    let mut topics = Vec::new();
    let mut placement = Placement::new(&target);
    for topic in &source.topics {
        topics.push(
            planner
                .topic(client, &target, topic, &point.cuts, &mut placement, &mut losses)
                .await
                .context(&topic.name)?,
        );
    }
    // Attached topics serve after a small download, so they go first.
    topics.sort_by_key(|topic| topic.partitions.iter().map(|partition| partition.bytes).sum::<u64>());
    if !point.rolled_back.is_empty() {
        losses.push(format!(
            "The last transactions of {} producers are aborted, because no later moment is proven to lie between two \
             of them. Consumer groups go back as far, so they may read some records twice.",
            point.rolled_back.len()
        ));
    }
    let newest = source.checkpoints.first().map(|(_, checkpoint)| checkpoint);
    losses
        .extend(newest.iter().flat_map(|it| &it.omissions).map(|omission| format!("The backup reported: {omission}.")));
    losses.extend(newest.is_none().then(|| "No backup has run, so there are no group offsets, ACLs or quotas.".into()));
    for earlier in newest.iter().flat_map(|it| &it.deleted_topics).filter(|_| !options.patterns.is_empty()) {
        losses.extend(topics.iter().any(|topic| topic.name == earlier.name).then(|| {
            let until = format_time(earlier.last_checkpoint_ms);
            format!("An earlier topic was also named {}. To restore that one, pass --until {until}.", earlier.name)
        }));
    }
    let absent = newest.iter().flat_map(|it| &it.deleted_topics).filter(|_| options.patterns.is_empty());
    let absent = absent.map(|it| &it.name).filter(|name| topics.iter().all(|topic| topic.name != **name));
    let absent: BTreeSet<&str> = absent.map(|name| name.as_str()).collect();
    if !absent.is_empty() {
        losses.push(format!(
            "These topics had been deleted, or an earlier restore had not brought them back, so they are restored only \
             if you name them: {}.",
            Vec::from_iter(absent).join(", ")
        ));
    }
    // A cluster that is in use has its own ACLs and quotas, which may have changed on purpose.
    let of_other_cluster = newest.filter(|checkpoint| checkpoint.cluster != target.id);
    let is_new = former_owner.is_some() || target.topics.is_empty() && of_other_cluster.is_some();
    let access = newest.filter(|_| is_new || options.patterns.is_empty());
    if of_other_cluster.is_some_and(|it| access.is_none() && !(it.acls.is_empty() && it.quotas.is_empty())) {
        losses.push("The old cluster's ACLs and quotas are not restored, because this one already has topics.".into());
    }
    let acls = access.map(|it| it.acls.clone()).unwrap_or_default();
    if !acls.is_empty() && !client.has_authorizer(any_broker(&target)?).await? {
        bail!(
            Refused,
            "the old cluster had {} ACLs, and the new one has no authorizer; set authorizer.class.name",
            acls.len()
        );
    }
    let request = RestoreRequest {
        id: Uuid((u128::from(runtime::random()) << 64 | u128::from(runtime::random())).to_be_bytes()),
        cluster: target.id.clone(),
        arguments: options.arguments(),
        from: options.from.clone(),
        point_ms: point.at_ms,
        groups: within_topics(point.groups, &topics),
        rolled_back_producers: point.rolled_back,
        acls,
        quotas: access.map(|it| it.quotas.clone()).unwrap_or_default(),
        topics,
        losses,
    };
    let downloads_history = !can_attach && source.topics.iter().any(|topic| topic.settings.is_tiered());
    let leaves_topics_out = newest.iter().flat_map(|it| &it.topics).any(|it| !is_selected(&options.patterns, &it.name));
    let mut doubt = point.doubt;
    if doubt.is_none() && leaves_topics_out && has_transactions(&node.reader, &source, &point.cuts).await? {
        doubt = Some("it leaves out topics to which the same transactions may have written".into());
    }
    Ok(Plan { request, is_resumed: false, former_owner, doubt, downloads_history })
}

async fn has_transactions(reader: &Arc<Reader>, source: &Source, cuts: &BTreeMap<PartitionId, Cut>) -> Result<bool> {
    let partitions = source.topics.iter().flat_map(|topic| &topic.partitions);
    let restored = partitions.filter_map(|it| Some((it, it.lineage.until(cuts.get(&it.partition.id)?.end))));
    let checks = restored.map(async |(it, lineage)| reader.ends_with_transactions(&it.partition, &lineage).await);
    stream::iter(checks).buffer_unordered(PARALLEL_PARTITIONS).try_any(std::future::ready).await
}

/// Fails if the backup had not finished copying a topic that replaced another, which may then have more of the records.
async fn check_not_incomplete_copy(index: &Index, source: &Source, point: &Point, patterns: &[Pattern]) -> Result<()> {
    let Some((id, newest)) = source.checkpoints.first().filter(|_| !source.has_backup_stopped) else { return Ok(()) };
    let used = source.checkpoints.iter().find(|(id, _)| Some(id.at_ms) == point.at_ms);
    for topic in newest.topics.iter().filter(|topic| is_selected(patterns, &topic.name)) {
        let mut cuts = point.cuts.iter().filter(|(id, _)| id.topic_id == topic.id).peekable();
        let is_at_point = used.is_some_and(|(_, used)| used.topics.iter().any(|it| it.id == topic.id));
        let is_incomplete = !is_at_point || cuts.peek().is_none() || cuts.any(|(_, cut)| cut.lost_until.is_some());
        let earlier = newest.deleted_topics.iter().filter(|earlier| is_incomplete && earlier.name == topic.name);
        let Some(earlier) = earlier.max_by_key(|it| it.last_checkpoint_ms) else { continue };
        if index.topics_named(&topic.name).await?.iter().any(|it| it.id == earlier.id && !it.is_empty()) {
            bail!(
                Refused,
                "the backup lacks records of {}, which replaced an earlier topic of that name, as a restore does. For \
                 the earlier topic, pass --until {}. For what the backup has of the later one, pass --until {}",
                topic.name,
                format_time(earlier.last_checkpoint_ms),
                format_time(id.at_ms)
            );
        }
    }
    Ok(())
}

/// Returns the cluster from which the target must take the archive over, if there is one.
async fn check_owner(archive: &Arc<Archive>, source: &Arc<Archive>, target: &ClusterId) -> Result<Option<ClusterId>> {
    let facts = archive.admission.list_facts().await?;
    facts.check(&archive.setup.current(), None)?;
    if Arc::ptr_eq(archive, source) {
        return Ok(facts.owner().filter(|owner| *owner != target).cloned());
    }
    if archive.stores.check_marker().await? == source.stores.check_marker().await? {
        bail!(Config, "--from names the new cluster's own archive; give that cluster another one, or leave --from out");
    }
    facts.check_cluster(Some(target)).map(|_| None)
}

/// Keeps the offsets of restored partitions, and moves them into the restored range. A consumer would
/// otherwise reset its offset, by default to the end.
fn within_topics(mut groups: GroupOffsets, topics: &[TopicRestore]) -> GroupOffsets {
    let topics: BTreeMap<_, _> = topics.iter().map(|topic| (&topic.name, &topic.partitions)).collect();
    groups.retain(|_, offsets| {
        offsets.retain_mut(|it| {
            let planned = topics.get(&it.topic).and_then(|partitions| partitions.get(it.partition as usize));
            planned.inspect(|planned| it.offset = it.offset.clamp(planned.offsets.start, planned.offsets.end)).is_some()
        });
        !offsets.is_empty()
    });
    groups
}
