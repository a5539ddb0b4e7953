package io.coldlog.kafka;

import com.yammer.metrics.core.Metric;
import com.yammer.metrics.core.MetricName;
import io.coldlog.internal.v1.TopicTiering;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.List;
import java.util.Map;
import java.util.SortedMap;
import java.util.TreeMap;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.server.metrics.KafkaYammerMetrics;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reads from the broker which topics it tiers, and for how long it holds their segments back.
 *
 * <p>Kafka's interfaces give a plugin no topic settings, and an admin client would need credentials. Each log is
 * therefore reached through the gauge that it registers, and read by reflection. Only the status and flushes use the
 * result, and without it they count every topic as tiered.
 */
final class TopicTieringSettings {
    private static final Logger LOG = LoggerFactory.getLogger(TopicTieringSettings.class);
    /** The number of references between a gauge and its log: the gauge, its supplier, and one wrapper to spare. */
    private static final int MAX_DEPTH = 3;

    private boolean hasWarned;

    /** Returns the settings of each topic that the broker has, by topic name. Returns none if it cannot read them. */
    List<TopicTiering> read() {
        SortedMap<String, TopicTiering> topics = new TreeMap<>();
        try {
            for (Map.Entry<MetricName, Metric> metric :
                    KafkaYammerMetrics.defaultRegistry().allMetrics().entrySet()) {
                if (metric.getKey().getName().equals("LogEndOffset")
                        && metric.getKey().getType().equals("Log")) {
                    Object log = findLog(metric.getValue(), MAX_DEPTH);
                    if (log == null) {
                        throw new NoSuchFieldException("the gauge " + metric.getKey() + " does not refer to a log");
                    }
                    String topic = ((TopicPartition) call(log, "topicPartition")).topic();
                    if (!topics.containsKey(topic)) {
                        topics.put(topic, describe(topic, log));
                    }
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

    private static Object findLog(Object from, int depth) throws IllegalAccessException {
        if (from == null || from.getClass().getSimpleName().equals("UnifiedLog")) {
            return from;
        }
        if (depth == 0 || from.getClass().getModule().isNamed()) {
            return null;
        }
        for (Field field : from.getClass().getDeclaredFields()) {
            if (!Modifier.isStatic(field.getModifiers()) && field.trySetAccessible()) {
                Object log = findLog(field.get(from), depth - 1);
                if (log != null) {
                    return log;
                }
            }
        }
        return null;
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

    private static Object call(Object target, String method) throws ReflectiveOperationException {
        return target.getClass().getMethod(method).invoke(target);
    }
}
