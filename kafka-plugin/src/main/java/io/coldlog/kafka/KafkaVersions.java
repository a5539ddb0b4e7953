package io.coldlog.kafka;

import java.lang.reflect.Constructor;
import java.util.Arrays;
import java.util.Optional;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.config.TopicConfig;
import org.apache.kafka.common.utils.AppInfoParser;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** Refuses a broker that is too old, and uses by reflection the segment metadata that Kafka 4.0 added. */
final class KafkaVersions {
    /** The constructor whose last parameter says that the transaction index is empty. Kafka 3.9 lacks it. */
    private static final Optional<Constructor<?>> WITH_ABORTS_FLAG = Arrays.stream(
                    RemoteLogSegmentMetadata.class.getConstructors())
            .filter(constructor -> constructor.getParameterCount() == 11)
            .findFirst();

    private KafkaVersions() {}

    /** Fails on Kafka 3.8 and older. It looks for a setting of 3.9, because vendors number their versions differently. */
    static void requireSupported() {
        try {
            TopicConfig.class.getField("REMOTE_LOG_COPY_DISABLE_CONFIG");
        } catch (NoSuchFieldException e) {
            throw new ConfigException("coldlog does not support this broker's version, " + AppInfoParser.getVersion()
                    + ". Up to Kafka 3.8, failed uploads count against retention.bytes, so Kafka would delete data"
                    + " during a pause or an outage of the store. Upgrade to Kafka 3.9.1 or later.");
        }
    }

    /** Marks a segment as having no aborted transactions, so that Kafka 4.0 and later skip its transaction index. */
    static RemoteLogSegmentMetadata withNoAborts(RemoteLogSegmentMetadata segment) {
        if (WITH_ABORTS_FLAG.isEmpty()) {
            return segment;
        }
        try {
            return (RemoteLogSegmentMetadata) WITH_ABORTS_FLAG
                    .get()
                    .newInstance(
                            segment.remoteLogSegmentId(),
                            segment.startOffset(),
                            segment.endOffset(),
                            segment.maxTimestampMs(),
                            segment.brokerId(),
                            segment.eventTimestampMs(),
                            segment.segmentSizeInBytes(),
                            segment.customMetadata(),
                            segment.state(),
                            segment.segmentLeaderEpochs(),
                            true);
        } catch (ReflectiveOperationException e) {
            throw new KafkaException("cannot create the metadata of " + Segments.describe(segment), e);
        }
    }

    /** Returns true if a segment is marked as having no aborted transactions. */
    static boolean isKnownToHaveNoAborts(RemoteLogSegmentMetadata segment) {
        try {
            return (Boolean)
                    RemoteLogSegmentMetadata.class.getMethod("isTxnIdxEmpty").invoke(segment);
        } catch (ReflectiveOperationException olderBroker) {
            return false;
        }
    }
}
