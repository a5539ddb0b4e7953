package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.kafka.SegmentOwnerCache.Owner;
import java.util.Map;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.junit.jupiter.api.Test;

/** Tests eviction from the segment owner cache. */
class SegmentOwnerCacheTest {
    @Test
    void evictsTheLeastRecentlyUsedEntry() {
        SegmentOwnerCache owners = new SegmentOwnerCache();
        for (int i = 0; i < SegmentOwnerCache.CAPACITY; i++) {
            owners.remember(segment(i), Owner.PREVIOUS);
        }
        assertEquals(Owner.PREVIOUS, owners.of(segment(0)));
        owners.remember(segment(SegmentOwnerCache.CAPACITY), Owner.NOBODY);

        assertEquals(Owner.PREVIOUS, owners.of(segment(0)));
        assertEquals(Owner.UNKNOWN, owners.of(segment(1)));
        assertEquals(Owner.PREVIOUS, owners.of(segment(2)));
    }

    private static RemoteLogSegmentMetadata segment(int number) {
        var id = new RemoteLogSegmentId(PluginFixture.SEGMENT.topicIdPartition(), new Uuid(0, number));
        return new RemoteLogSegmentMetadata(id, 0, 0, 0, 0, 0, 1, Map.of(0, 0L));
    }
}
