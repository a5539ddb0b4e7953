//! Carries out a restore. Every step can be repeated.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_core::{
    backup::GroupOffset,
    cluster_restore::{BrokerProgress, RestoreRequest, Restores, TopicRestore},
    node::Node,
};
use coldlog_format::kafka::{PartitionId, Uuid};
use coldlog_kafka_client::{KafkaClient, NewTopic, OffsetKind};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::{Instant, sleep};

use super::{PARALLEL_PARTITIONS, Plan};
use crate::context::any_broker;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the brokers may make no progress, or a request may keep failing.
const STALL_LIMIT: Duration = Duration::from_secs(90);
/// How long the brokers may take to open a topic's replicas. They read each log once, to build its indexes.
const OPEN_LIMIT: Duration = Duration::from_secs(1800);
/// How long a broker may keep starting its downloads again without finishing one.
const RETRY_LIMIT: Duration = Duration::from_secs(1800);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const START_AGAIN: &str = "Delete the topic, drop this restore with --abandon --yes, and restore the missing topics";

/// A step of a running restore.
pub enum Progress<'a> {
    /// The brokers have written this many bytes so far.
    Written(u64),
    /// A broker has failed with this error, and tries again.
    Retrying(&'a str),
    /// A topic is ready for clients.
    Serving(&'a TopicRestore),
}

/// Runs the restore to its end. Returns a sentence for each consumer group that it had to leave as it was.
pub async fn execute(
    node: &Node,
    client: &KafkaClient,
    plan: &Plan,
    on_progress: &dyn Fn(Progress),
) -> Result<Vec<String>> {
    let archive = &node.archive;
    let request = &plan.request;
    if plan.former_owner.is_some() {
        archive.admission.take_over(Some(request.cluster.clone())).await?;
    }
    archive.admission.admit_writer(Some(&request.cluster)).await?;
    if !plan.is_resumed {
        Restores(archive).open(request).await?;
    }
    let run = async {
        create_topics(node, client, request, on_progress).await?;
        let commits = request.groups.iter().map(|(group, offsets)| restore_group(client, group, offsets));
        let skipped: Vec<_> = stream::iter(commits).buffered(PARALLEL_PARTITIONS).try_collect().await?;
        // The ACLs go last, because they may take this user's rights away.
        let layout = client.layout().await?;
        if !request.quotas.is_empty() {
            client.set_quotas(any_broker(&layout)?, &request.quotas).await.context("cannot restore the quotas")?;
        }
        if !request.acls.is_empty() {
            client.create_acls(any_broker(&layout)?, &request.acls).await.context("cannot restore the ACLs")?;
        }
        Restores(archive).close(request.id).await?;
        Ok(skipped.into_iter().flatten().collect())
    };
    let outcome: Result<_> = run.await;
    node.notifications.flush().await;
    outcome.map_err(|error| match error.to_string().contains(START_AGAIN) {
        true => error,
        false => error.with_advice("run the same command again to resume"),
    })
}

/// Creates each topic as soon as the brokers have written all of its replicas, and waits until they serve it.
async fn create_topics(
    node: &Node,
    client: &KafkaClient,
    request: &RestoreRequest,
    on_progress: &dyn Fn(Progress),
) -> Result<()> {
    let brokers: BTreeSet<i32> =
        request.topics.iter().flat_map(|it| &it.partitions).flat_map(|it| it.replicas.iter().copied()).collect();
    let mut waiting: Vec<&TopicRestore> = request.topics.iter().collect();
    let mut opening: Vec<(&TopicRestore, Uuid, Instant)> = Vec::new();
    let mut last_bytes = (0, Instant::now());
    let mut last_finished = (0, Instant::now());
    let mut reported_errors = BTreeSet::new();
    while !waiting.is_empty() || !opening.is_empty() {
        let read = async |broker: &i32| {
            Result::<_>::Ok((*broker, Restores(&node.archive).read_progress(request.id, *broker).await?))
        };
        let progress: BTreeMap<i32, Option<BrokerProgress>> =
            try_join_all(brokers.iter().map(read)).await?.into_iter().collect();
        let bytes = progress.values().flatten().map(|it| it.bytes).sum();
        on_progress(Progress::Written(bytes));
        let lagging = |topic: &TopicRestore| {
            let mut replicas = (0..)
                .zip(&topic.partitions)
                .flat_map(|(number, it)| it.replicas.iter().map(move |broker| (number, *broker)));
            let has_written = |number, broker| {
                progress[&broker].as_ref().is_some_and(|it| it.written.contains(&(topic.name.clone(), number)))
            };
            replicas.find(|(number, broker)| !has_written(*number, *broker))
        };
        for topic in waiting.extract_if(.., |topic| lagging(topic).is_none()).collect::<Vec<_>>() {
            opening.push((
                topic,
                create_topic(node, client, request.id, topic).await.context(&topic.name)?,
                Instant::now(),
            ));
        }
        for (topic, id, since) in std::mem::take(&mut opening) {
            match check_serving(client, topic, id).await {
                Ok(()) => on_progress(Progress::Serving(topic)),
                Err(error) if error.is_transient() && since.elapsed() < OPEN_LIMIT => opening.push((topic, id, since)),
                Err(error) => return Err(error.context(&topic.name)),
            }
        }
        let written: usize = progress.values().flatten().map(|it| it.written.len()).sum();
        let error = progress.values().flatten().find_map(|it| it.error.clone());
        if bytes != last_bytes.0 || written != last_finished.0 {
            last_bytes = (bytes, Instant::now());
        }
        if written != last_finished.0 || error.is_none() {
            last_finished = (written, Instant::now());
        }
        if let Some(error) = error.filter(|error| reported_errors.insert(error.clone())) {
            on_progress(Progress::Retrying(&error));
        }
        if let Some((topic, (number, broker))) = waiting.iter().find_map(|topic| Some((topic, lagging(topic)?)))
            && (last_bytes.1.elapsed() > STALL_LIMIT || last_finished.1.elapsed() > RETRY_LIMIT)
        {
            let cause = progress[&broker]
                .as_ref()
                .and_then(|it| it.error.as_deref())
                .unwrap_or("it has reported nothing new; check its log");
            bail!(Unavailable, "broker {broker} has not written {}-{number}: {cause}", topic.name);
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Creates the topic unless it exists, and attaches its history. Returns its id.
async fn create_topic(node: &Node, client: &KafkaClient, restore_id: Uuid, topic: &TopicRestore) -> Result<Uuid> {
    let restores = Restores(&node.archive);
    let find_or_create = async || {
        let layout = client.layout().await?;
        if let Some(found) = layout.topics.get(&topic.name) {
            let described = client.topic_settings(any_broker(&layout)?, &[&topic.name]).await?.remove(&topic.name);
            let settings = described.transpose()?.unwrap_or_default().overrides;
            let differs = found.partitions.len() != topic.partitions.len()
                || topic.settings.keys().any(|name| !settings.contains_key(name));
            // The operator may have changed a topic that an earlier run created.
            if differs && !restores.has_created(restore_id, found.id).await? {
                bail!(Conflict, "a client has created the topic, without its partitions or settings. {START_AGAIN}");
            }
            return Ok(found.id);
        }
        let replicas = topic.partitions.iter().map(|partition| &partition.replicas[..]).collect();
        let new = NewTopic { name: &topic.name, replicas, settings: &topic.settings };
        Ok(client.create_topic(any_broker(&layout)?, new, false).await?.0)
    };
    let topic_id = retry(find_or_create).await?;
    restores.mark_created(restore_id, topic_id).await?;
    let attachments = (0..).zip(&topic.partitions).filter_map(|(number, it)| Some((number, it.attachment.as_ref()?)));
    let attach = attachments.map(async |(number, attachment)| {
        node.index.partition(&PartitionId { topic: topic.name.clone(), topic_id, number }).attach(attachment).await
    });
    stream::iter(attach).buffer_unordered(PARALLEL_PARTITIONS).try_collect::<()>().await?;
    Ok(topic_id)
}

/// Succeeds once every partition reaches its restored end, and has no record before its restored start.
async fn check_serving(client: &KafkaClient, topic: &TopicRestore, topic_id: Uuid) -> Result<()> {
    let layout = client.layout().await?;
    let ids: Vec<PartitionId> = (0..topic.partitions.len() as i32)
        .map(|number| PartitionId { topic: topic.name.clone(), topic_id, number })
        .collect();
    let lookup = |kind| client.offsets(&layout, &ids, kind, REQUEST_TIMEOUT);
    let (starts, ends) = tokio::join!(lookup(OffsetKind::Start), lookup(OffsetKind::Stable));
    for (id, planned) in ids.iter().zip(&topic.partitions) {
        let leader = layout.partition(id).and_then(|partition| layout.brokers.get(&partition.leader));
        let (Some(leader), Some(start), Some(end)) = (leader, starts.get(id), ends.get(id)) else {
            bail!(Unavailable, "partition {} has no leader that answers", id.number);
        };
        if *end < planned.offsets.end {
            bail!(
                Unavailable,
                "partition {} ends at offset {end}, and not at {}, as happens if a broker restarts before the topic is \
                 created. {START_AGAIN}",
                id.number,
                planned.offsets.end
            );
        }
        // Kafka takes the start of a tiered topic from its first segment, which may begin with deleted records.
        if *start < planned.offsets.start {
            client.delete_records(&leader.address, &topic.name, id.number, planned.offsets.start).await?;
        }
    }
    Ok(())
}

/// Commits the group's offsets for the partitions in which it has none, so that a resumed restore moves no consumer
/// back. Returns a sentence if the group is running.
async fn restore_group(client: &KafkaClient, group: &String, offsets: &[GroupOffset]) -> Result<Option<String>> {
    let commit = async || {
        let coordinator = client.coordinator(any_broker(&client.layout().await?)?, group).await?;
        let existing = client.group_offsets(&coordinator, std::slice::from_ref(group)).await?;
        let existing: BTreeSet<_> = existing.values().flatten().map(|it| (&it.topic, it.partition)).collect();
        let missing: Vec<_> =
            offsets.iter().filter(|it| !existing.contains(&(&it.topic, it.partition))).cloned().collect();
        if missing.is_empty() { Ok(()) } else { client.commit_offsets(&coordinator, group, &missing).await }
    };
    match retry(commit).await {
        Err(error) if error.kind == Kind::Conflict => Ok(Some(format!(
            "The offsets of group {group:?} are not restored, because it has running consumers. The plan's JSON has \
             them."
        ))),
        outcome => outcome.map(|()| None).context(format_args!("cannot restore group {group:?}")),
    }
}

/// Repeats a request while it fails in a way that may pass, such as while a new cluster elects its coordinators.
async fn retry<T>(request: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match request().await {
            Err(error) if error.is_transient() && began.elapsed() < STALL_LIMIT => sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}
