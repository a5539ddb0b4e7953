//! Makes the lookup calls that the plugin's metadata manager makes.

use std::time::Instant;

use coldlog::v1::{self, Partition, StoredSegment};
use tonic::Status;

use super::{
    client::{Client, reply},
    wait::with_timeout,
};

/// A partition as it is assigned to a broker, counted from its last leader change.
pub struct Replica {
    client: Client,
    partition: Partition,
    since: Instant,
    id: u64,
}

impl Client {
    /// Returns a replica whose last leader change happens now.
    pub fn replica(&self, partition: &Partition) -> Replica {
        Replica { client: self.clone(), partition: partition.clone(), since: Instant::now(), id: rand::random() }
    }

    pub async fn load(&self, replicas: &[Replica]) -> Result<(), Status> {
        let replicas = replicas.iter().filter_map(Replica::to_proto).collect();
        reply(self.segments().load(v1::LoadRequest { replicas })).await.map(drop)
    }
}

impl Replica {
    /// Makes the next calls look as if they were sent when the assignment began, and were delayed in transit.
    pub fn delay_calls(&mut self) {
        self.since = Instant::now();
    }

    fn to_proto(&self) -> Option<v1::Replica> {
        Some(v1::Replica {
            partition: Some(self.partition.clone()),
            max_age_ms: self.since.elapsed().as_millis() as u64,
            assignment_id: self.id,
        })
    }

    pub async fn find(&self, epoch: i32, offset: i64) -> Result<Option<v1::Segment>, Status> {
        self.search(epoch, offset, false).await
    }

    /// Finds a segment as the plugin does for a consumer's fetch.
    pub async fn find_to_read(&self, epoch: i32, offset: i64) {
        let request =
            v1::FindSegmentRequest { replica: self.to_proto(), epoch, offset, with_aborts: false, will_read: true };
        assert!(reply(self.client.segments().find_segment(request)).await.unwrap().found.is_some());
    }

    pub async fn search(&self, epoch: i32, offset: i64, with_aborts: bool) -> Result<Option<v1::Segment>, Status> {
        let request = v1::FindSegmentRequest { replica: self.to_proto(), epoch, offset, with_aborts, will_read: false };
        Ok(reply(self.client.segments().find_segment(request)).await?.found.and_then(|found| found.segment))
    }

    pub async fn highest(&self, epoch: i32) -> Result<Option<i64>, Status> {
        let request = v1::GetHighestOffsetRequest { replica: self.to_proto(), epoch };
        Ok(reply(self.client.segments().get_highest_offset(request)).await?.offset)
    }

    pub async fn list(&self, epoch: Option<i32>) -> Result<Vec<StoredSegment>, Status> {
        let request = v1::ListSegmentsRequest { replica: self.to_proto(), epoch };
        let mut stream = reply(self.client.segments().list_segments(request)).await?;
        let mut segments = Vec::new();
        while let Some(message) = with_timeout("a listing", stream.message()).await? {
            segments.extend(message.segments);
        }
        Ok(segments)
    }
}
