package io.coldlog.kafka;

import static io.coldlog.kafka.BrokerInternals.call;

import org.apache.kafka.common.TopicIdPartition;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Moves a cloned partition's log start past the segments that the original cluster has deleted.
 *
 * <p>Kafka notices such segments only at the next change of leader. Until then, a consumer would be refused at the log
 * start, and would reset its position to that same offset forever.
 */
final class CloneLogStart {
    private static final Logger LOG = LoggerFactory.getLogger(CloneLogStart.class);

    private CloneLogStart() {}

    /** Makes the call that Kafka's own retention makes, by reflection. The plugin interfaces have no method for it. */
    static void advance(TopicIdPartition partition, long offset) {
        try {
            for (Object log : BrokerInternals.gaugeOwners("Log", "LogEndOffset", "UnifiedLog")) {
                if (partition.topicPartition().equals(call(log, "topicPartition"))
                        && !(Boolean) call(log, "isFuture")
                        && partition.topicId().equals(call(call(log, "topicId"), "get"))) {
                    log.getClass()
                            .getMethod("updateLogStartOffsetFromRemoteTier", long.class)
                            .invoke(log, offset);
                }
            }
        } catch (ReflectiveOperationException | RuntimeException | LinkageError e) {
            LOG.warn(
                    "The cluster that {} was cloned from has deleted its records before offset {}, and this broker's log"
                            + " start cannot be moved there. Delete those records with kafka-delete-records.sh.",
                    partition.topicPartition(),
                    offset,
                    e);
        }
    }
}
