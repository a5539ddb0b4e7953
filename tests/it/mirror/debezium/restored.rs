//! Debezium's topics come back under new ids with their old events.

use super::Bank;
use crate::support::kafka::log::random_id;

#[tokio::test]
async fn restored_topics_repeat_no_change_even_where_retention_has_taken_the_originals() {
    for trimmed_until in [0, 1] {
        let mut bank = Bank::new(1, &["a id:int32 v:string"]).await;
        bank.source.unseen("put a 1 x").snapshot().commit("put a 2 x").commit("put a 1 y");
        bank.mirror().await;

        for topic in ["bank.public.a", "bank.transaction"] {
            let mut restored = bank.source.replica(topic);
            for log in &mut restored {
                bank.lake.sidecar.trim(log, trimmed_until).await.unwrap();
                log.partition.topic_id = random_id();
                bank.lake.sidecar.roll(log, 0..log.end).await.unwrap();
            }
            bank.source.elect_replica(restored);
        }
        bank.source.commit("delete a 2");
        bank.mirror().await;
        assert_eq!(bank.changes("a", "id").await, ["1", "2", "1", "2"]);
    }
}
