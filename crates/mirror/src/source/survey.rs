//! Finds the partitions of a set of topics, and the offsets that each has in the archive and on the brokers.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use coldlog_common::error::{Context, Error, Result};
use coldlog_format::kafka::{PartitionId, Topic, Uuid, epochs::Epochs};
use coldlog_kafka_client::{LiveTopic, ReadEpochs};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{PartitionExtent, RecordSource};
use crate::{iceberg::progress::Progress, settings::Share};

/// How long a listing of the archive is reused. Only a mirror with brokers reuses listings, because it can read newer
/// records from the brokers.
const LISTING_TTL: Duration = Duration::from_secs(60);
const PARALLEL_LISTINGS: usize = 32;
const PARALLEL_TOPICS: usize = 8;

/// The partitions that a table's topics have at one moment.
#[derive(Clone, Default)]
pub struct PartitionSurvey {
    /// The partitions in this mirror's share. If a topic was recreated, those of the older topic come first.
    pub extents: Vec<PartitionExtent>,
    /// The topics that neither the archive nor the brokers have.
    pub absent: Vec<Topic>,
    /// The errors of the topics and partitions that could not be listed.
    pub errors: Vec<Error>,
}

/// The recent listings of the archive, by topic.
#[derive(Default)]
pub struct ListingCache(BTreeMap<Topic, Listing>);

struct Listing {
    at: Instant,
    ids: Vec<Uuid>,
    extents: Vec<PartitionExtent>,
}

impl ListingCache {
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl PartitionSurvey {
    /// Returns the partitions of each topic name.
    pub fn by_topic(&self) -> impl Iterator<Item = (&Topic, &[PartitionExtent])> {
        self.extents.chunk_by(|a, b| a.id.topic == b.id.topic).map(|extents| (&extents[0].id.topic, extents))
    }

    /// Returns the partitions that the table reads. If a topic was recreated, the table starts at the oldest topic of
    /// that name that it has already read from, or else at the current topic.
    pub fn followed(&self, progress: &Progress) -> impl Iterator<Item = &PartitionExtent> {
        self.by_topic().flat_map(|(_, extents)| {
            extents.iter().skip_while(|extent| !extent.is_current && !progress.has_topic_of(&extent.id))
        })
    }

    /// Returns the followed partitions by topic name and partition number, with older topics first.
    pub fn followed_by_name(&self, progress: &Progress) -> HashMap<(&Topic, i32), Vec<&PartitionExtent>> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for extent in self.followed(progress) {
            by_name.entry((&extent.id.topic, extent.id.number)).or_default().push(extent);
        }
        by_name
    }
}

impl RecordSource {
    /// Lists the topics' partitions. A failure of one partition is added to `errors` and does not affect the others.
    pub async fn survey(&self, topics: &[Topic], share: Share, listings: &mut ListingCache) -> PartitionSurvey {
        let mut survey = PartitionSurvey::default();
        listings.0.retain(|_, listing| self.brokers.is_some() && listing.at.elapsed() < LISTING_TTL);
        let surveys: Vec<_> =
            topics.iter().map(|topic| self.survey_topic(topic, share, listings.0.remove(topic))).collect();
        let surveys: Vec<_> = stream::iter(surveys).buffered(PARALLEL_TOPICS).collect().await;
        for (topic, (mut part, listing)) in topics.iter().zip(surveys) {
            listings.0.extend(listing.map(|listing| (topic.clone(), listing)));
            survey.extents.append(&mut part.extents);
            survey.absent.append(&mut part.absent);
            survey.errors.append(&mut part.errors);
        }
        survey
    }

    /// Surveys one topic. Also returns its listing of the archive, if that is complete and may be reused.
    async fn survey_topic(
        &self,
        topic: &Topic,
        share: Share,
        cached: Option<Listing>,
    ) -> (PartitionSurvey, Option<Listing>) {
        let mut survey = PartitionSurvey::default();
        let listing = match cached {
            Some(listing) => listing,
            None => match self.list(topic, share, &mut survey.errors).await {
                Ok(listing) => listing,
                // Without the archive's topic ids, the brokers' topic could be mistaken for a new one.
                Err(error) => {
                    survey.errors.push(error.context(topic));
                    return (survey, None);
                }
            },
        };
        survey.extents = listing.extents.clone();
        let is_complete = survey.errors.is_empty();
        let is_live =
            self.add_live_partitions(topic, share, &listing.ids, &mut survey.extents, &mut survey.errors).await;
        if !is_live && listing.ids.is_empty() && survey.errors.is_empty() {
            survey.absent.push(topic.clone());
        }
        (survey, is_complete.then_some(listing))
    }

    async fn list(&self, topic: &Topic, share: Share, errors: &mut Vec<Error>) -> Result<Listing> {
        let at = Instant::now();
        let mut named = self.index.topics_named(topic).await?;
        named.retain(|named| !named.partitions.is_empty());
        let ids: Vec<Uuid> = named.iter().map(|named| named.id).collect();
        let partitions: Vec<_> = named
            .into_iter()
            .flat_map(|named| named.partitions)
            .filter(|(partition, _)| share.has(partition.id.number))
            .collect();
        let newest = ids.last().copied();
        let extent = |(partition, _): (std::sync::Arc<coldlog_core::index::Partition>, _)| {
            let reader = self.reader.clone();
            let is_certain = self.brokers.is_none();
            async move {
                let lineage = async {
                    reader.lineage(&partition, partition.view_since(Some(at)).await?, &Epochs::default()).await
                };
                let archived = Some(lineage.await.context(&partition.id)?);
                let id = partition.id.clone();
                Result::<_>::Ok(PartitionExtent {
                    is_current: Some(id.topic_id) == newest,
                    id,
                    partition,
                    archived,
                    live: None,
                    is_certain,
                    read_epochs: ReadEpochs::default(),
                })
            }
        };
        let extents: Vec<_> = stream::iter(partitions).map(extent).buffered(PARALLEL_LISTINGS).collect().await;
        Ok(Listing {
            at,
            ids,
            extents: extents.into_iter().filter_map(|extent| extent.map_err(|error| errors.push(error)).ok()).collect(),
        })
    }

    /// Adds the brokers' offsets to `extents`. Returns true if the brokers have the topic.
    async fn add_live_partitions(
        &self,
        topic: &Topic,
        share: Share,
        ids: &[Uuid],
        extents: &mut Vec<PartitionExtent>,
        errors: &mut Vec<Error>,
    ) -> bool {
        let Some(brokers) = &self.brokers else { return false };
        let Ok(found) = brokers
            .describe_topic(topic, |number| share.has(number))
            .await
            .map_err(|error| errors.push(error.context(topic)))
        else {
            return false;
        };
        extents.iter_mut().for_each(|extent| extent.is_certain = true);
        let Some(LiveTopic { id: live_id, partitions }) = found else { return false };
        // A partition without a partition.metadata file is archived under the zero topic id. If the archive has only
        // that id, it is taken to be the brokers' topic.
        let topic_id = if ids == [Uuid::ZERO] { Uuid::ZERO } else { live_id };
        let archived = extents.iter().enumerate().filter(|(_, extent)| extent.id.topic_id == topic_id);
        let index_by_number: HashMap<i32, usize> = archived.map(|(at, extent)| (extent.id.number, at)).collect();
        for (number, live) in partitions {
            let id = PartitionId { topic: topic.clone(), topic_id, number };
            let live = live.map_err(|error| errors.push(error.context(&id))).ok();
            match index_by_number.get(&number).map(|at| &mut extents[*at]) {
                Some(extent) => (extent.is_current, extent.is_certain, extent.live) = (true, live.is_some(), live),
                None => {
                    let partition = self.index.partition(&id);
                    let is_certain = live.is_some();
                    extents.push(PartitionExtent {
                        id,
                        is_current: true,
                        partition,
                        archived: None,
                        live,
                        is_certain,
                        read_epochs: ReadEpochs::default(),
                    });
                }
            }
        }
        true
    }
}
