package io.coldlog.kafka;

import java.lang.management.ManagementFactory;
import java.util.OptionalInt;
import javax.management.JMException;
import javax.management.ObjectName;
import org.apache.kafka.common.TopicPartition;

/** The state of the broker that has loaded the plugin. Kafka's interfaces do not give it, so it is read from JMX. */
final class BrokerStatus {
    private static final int RUNNING = 3;

    private BrokerStatus() {}

    /**
     * Returns true until the broker is running with the cluster's metadata applied, and again while it shuts down.
     * Returns false if the gauge is filtered out of JMX.
     */
    static boolean isStartingOrStopping() {
        return gauge("kafka.server:type=KafkaServer,name=BrokerState").orElse(RUNNING) != RUNNING;
    }

    /**
     * Returns true if this broker leads the partition: only a leader reports a replica count above 0. Returns false if
     * the gauge is filtered out of JMX.
     */
    static boolean isLeader(TopicPartition partition) {
        return gauge(replicasGauge(partition)).orElse(0) > 0;
    }

    /** Returns the JMX name of the gauge that counts a partition's replicas. */
    static String replicasGauge(TopicPartition partition) {
        return "kafka.cluster:type=Partition,name=ReplicasCount,topic=" + partition.topic() + ",partition="
                + partition.partition();
    }

    private static OptionalInt gauge(String name) {
        try {
            Object value = ManagementFactory.getPlatformMBeanServer().getAttribute(new ObjectName(name), "Value");
            return value instanceof Number ? OptionalInt.of(((Number) value).intValue()) : OptionalInt.empty();
        } catch (JMException e) {
            return OptionalInt.empty();
        }
    }
}
