package io.coldlog.kafka;

import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/**
 * Signals a failed copy that may have been stored, so Kafka must not delete it. Before Kafka 4.2, only an unchecked
 * exception prevents that delete.
 */
final class UnconfirmedCopyException extends RuntimeException {
    private static final long serialVersionUID = 1;

    private UnconfirmedCopyException(String message, Throwable cause) {
        super(message, cause);
    }

    /** Returns Kafka's retriable exception where the broker has it, and otherwise throws this one. */
    static RemoteStorageException toCheckedOrThrow(String message, Throwable cause) {
        return RetriableFailure.of(message, cause).orElseThrow(() -> new UnconfirmedCopyException(message, cause));
    }
}
