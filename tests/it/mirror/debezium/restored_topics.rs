//! Tests Debezium topics that are restored under new topic ids with their old events.

use super::CdcFixture;
use crate::support::kafka::log::random_id;

#[tokio::test]
async fn restored_topics_duplicate_no_change_even_after_retention_has_deleted_the_originals() {
    for trimmed_until in [0, 1] {
        let mut cdc = CdcFixture::new(1, &["a id:int32 v:string"]).await;
        cdc.source.apply_without_events("put a 1 x").snapshot().commit("put a 2 x").commit("put a 1 y");
        cdc.mirror().await;

        for topic in ["bank.public.a", "bank.transaction"] {
            let mut restored = cdc.source.replica(topic);
            for log in &mut restored {
                cdc.fixture.sidecar.trim(log, trimmed_until).await.unwrap();
                log.partition.topic_id = random_id();
                cdc.fixture.sidecar.roll(log, 0..log.end).await.unwrap();
            }
            cdc.source.elect_replica(restored);
        }
        cdc.source.commit("delete a 2");
        cdc.mirror().await;
        assert_eq!(cdc.changes("a", "id").await, ["1", "2", "1", "2"]);
    }
}
