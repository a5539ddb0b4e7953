package io.coldlog.kafka;

import static io.coldlog.kafka.BrokerInternals.call;

import io.coldlog.internal.v1.TopicTiering;
import java.util.List;
import java.util.SortedMap;
import java.util.TreeMap;
import org.apache.kafka.common.TopicPartition;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reads from the broker which topics it tiers, and for how long it holds their segments back.
 *
 * <p>Only the status and flushes use the result, and without it they count every topic as tiered.
 */
final class TopicTieringSettings {
    private static final Logger LOG = LoggerFactory.getLogger(TopicTieringSettings.class);

    private boolean hasWarned;

    /** Returns the settings of each topic that the broker has, by topic name. Returns none if it cannot read them. */
    List<TopicTiering> read() {
        SortedMap<String, TopicTiering> topics = new TreeMap<>();
        try {
            for (Object log : BrokerInternals.gaugeOwners("Log", "LogEndOffset", "UnifiedLog")) {
                String topic = ((TopicPartition) call(log, "topicPartition")).topic();
                if (!topics.containsKey(topic)) {
                    topics.put(topic, describe(topic, log));
                }
            }
        } catch (ReflectiveOperationException | RuntimeException | LinkageError e) {
            if (!hasWarned) {
                hasWarned = true;
                LOG.warn(
                        "Cannot read which topics this broker tiers, so coldlog status and coldlog flush count them all"
                                + " as tiered. Set enabled = false in coldlog's policy for the others.",
                        e);
            }
            return List.of();
        }
        return List.copyOf(topics.values());
    }

    private static TopicTiering describe(String topic, Object log) throws ReflectiveOperationException {
        Object config = call(log, "config");
        var tiering = TopicTiering.newBuilder()
                .setTopic(topic)
                .setIsTiered(
                        (Boolean) call(log, "remoteLogEnabled") && !(Boolean) call(config, "remoteLogCopyDisable"));
        try {
            tiering.setCopyLagMs((Long) call(config, "remoteCopyLagMs"));
            tiering.setCopyLagBytes((Long) call(config, "remoteCopyLagBytes"));
        } catch (NoSuchMethodException beforeKafka44) {
            // An older broker uploads each segment at once, as it does if these settings are 0.
        }
        return tiering.build();
    }
}
