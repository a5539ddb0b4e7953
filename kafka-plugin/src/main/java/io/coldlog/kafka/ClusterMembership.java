package io.coldlog.kafka;

import static io.coldlog.kafka.BrokerInternals.call;

import io.coldlog.internal.v1.Membership;
import java.util.Map;
import java.util.Optional;
import java.util.SortedSet;
import java.util.TreeSet;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Reads from the broker which brokers have replicas, so that the status can name one whose sidecar is missing. */
final class ClusterMembership {
    private static final Logger LOG = LoggerFactory.getLogger(ClusterMembership.class);

    /** The system property by which the metadata manager, in its own class loader, shows that it is in use. */
    static final String HAS_METADATA_MANAGER_PROPERTY = "coldlog.has.metadata.manager";

    private boolean hasWarned;
    /** Kafka's immutable image of the topics, from which {@link #membership} was read. */
    private Object topicsImage;

    private Membership membership;

    /** Returns nothing until the broker has started, or if its metadata cannot be read. */
    Optional<Membership> read() {
        try {
            Object manager = BrokerInternals.replicaManager().orElse(null);
            if (manager != null) {
                Object image = call(call(manager, "metadataCache"), "currentImage");
                Object topics = call(image, "topics");
                if (topics != topicsImage && !(Boolean) call(image, "isEmpty")) {
                    membership = Membership.newBuilder()
                            .setBrokerId((Integer) call(manager, "localBrokerId"))
                            .addAllBrokersWithReplicas(brokersWithReplicas(topics))
                            .build();
                    topicsImage = topics;
                }
            }
            return Optional.ofNullable(membership)
                    .map(known -> known.toBuilder()
                            .setHasMetadataManager(Boolean.getBoolean(HAS_METADATA_MANAGER_PROPERTY))
                            .build());
        } catch (ReflectiveOperationException | RuntimeException | LinkageError e) {
            if (!hasWarned) {
                hasWarned = true;
                LOG.warn(
                        "Cannot read which brokers the cluster has, so coldlog status and coldlog flush cannot notice a"
                                + " broker whose sidecar has never reported. Check that coldlog status lists them all.",
                        e);
            }
            return Optional.empty();
        }
    }

    private static SortedSet<Integer> brokersWithReplicas(Object topics) throws ReflectiveOperationException {
        SortedSet<Integer> brokers = new TreeSet<>();
        for (Object topic : ((Map<?, ?>) call(topics, "topicsById")).values()) {
            for (Object partition : ((Map<?, ?>) call(topic, "partitions")).values()) {
                for (int id : (int[]) partition.getClass().getField("replicas").get(partition)) {
                    brokers.add(id);
                }
            }
        }
        return brokers;
    }
}
