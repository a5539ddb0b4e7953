package io.coldlog.kafka;

import com.yammer.metrics.core.Metric;
import com.yammer.metrics.core.MetricName;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.server.metrics.KafkaYammerMetrics;

/**
 * Reaches the broker's own objects by reflection, through the gauges that they register. Kafka's interfaces give a
 * plugin neither topic settings nor the cluster's brokers, and an admin client would need credentials.
 */
final class BrokerInternals {
    /** The number of references between a gauge and its owner: the gauge, its supplier, and one wrapper to spare. */
    private static final int MAX_DEPTH = 3;

    private BrokerInternals() {}

    /** Returns the object of the named class that each gauge of this type and name refers to. */
    static List<Object> gaugeOwners(String type, String name, String className) throws ReflectiveOperationException {
        List<Object> owners = new ArrayList<>();
        for (Map.Entry<MetricName, Metric> metric :
                KafkaYammerMetrics.defaultRegistry().allMetrics().entrySet()) {
            if (metric.getKey().getName().equals(name)
                    && metric.getKey().getType().equals(type)) {
                Object owner = find(metric.getValue(), className, MAX_DEPTH);
                if (owner == null) {
                    throw new NoSuchFieldException("the gauge " + metric.getKey() + " refers to no " + className);
                }
                owners.add(owner);
            }
        }
        return owners;
    }

    /** Returns the broker's replica manager, once it has one. */
    static Optional<Object> replicaManager() throws ReflectiveOperationException {
        return gaugeOwners("ReplicaManager", "LeaderCount", "ReplicaManager").stream()
                .findFirst();
    }

    static Object call(Object target, String method) throws ReflectiveOperationException {
        return target.getClass().getMethod(method).invoke(target);
    }

    private static Object find(Object from, String className, int depth) throws IllegalAccessException {
        if (from == null || from.getClass().getSimpleName().equals(className)) {
            return from;
        }
        if (depth == 0 || from.getClass().getModule().isNamed()) {
            return null;
        }
        for (Field field : from.getClass().getDeclaredFields()) {
            if (!Modifier.isStatic(field.getModifiers()) && field.trySetAccessible()) {
                Object found = find(field.get(from), className, depth - 1);
                if (found != null) {
                    return found;
                }
            }
        }
        return null;
    }
}
