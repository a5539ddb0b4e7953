package io.coldlog.kafka;

import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/** Creates Kafka's {@code RetriableRemoteStorageException} by reflection, since only Kafka 4.2 and later have it. */
final class RetriableFailure {
    private static final String CLASS_NAME =
            "org.apache.kafka.server.log.remote.storage.RetriableRemoteStorageException";

    private RetriableFailure() {}

    /** Returns the retriable exception, or empty on an older broker. */
    static Optional<RemoteStorageException> of(String message, Throwable cause) {
        try {
            return Optional.of(Class.forName(CLASS_NAME)
                    .asSubclass(RemoteStorageException.class)
                    .getConstructor(String.class, Throwable.class)
                    .newInstance(message, cause));
        } catch (ReflectiveOperationException olderBroker) {
            return Optional.empty();
        }
    }

    /** Returns the retriable exception, or a plain {@link RemoteStorageException} on an older broker. */
    static RemoteStorageException orPlain(String message, Throwable cause) {
        return of(message, cause).orElseGet(() -> new RemoteStorageException(message, cause));
    }
}
