package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayInputStream;
import java.io.InputStream;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.function.Function;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/**
 * A fake previous plugin that answers each read with a description of the call. It may run in another class loader, so
 * a test controls it through the {@code script} setting: a function that receives each call's description, and returns
 * an exception to throw or null.
 */
public final class FakePlugin implements RemoteStorageManager {
    private Function<String, RemoteStorageException> script = call -> null;

    @Override
    @SuppressWarnings("unchecked")
    public void configure(Map<String, ?> configs) {
        Map<String, Object> rest = new TreeMap<>(configs);
        if (!rest.containsKey("script")) {
            throw new IllegalArgumentException("no script");
        }
        script = (Function<String, RemoteStorageException>) rest.remove("script");
        script.apply("configure " + rest);
    }

    @Override
    public Optional<CustomMetadata> copyLogSegmentData(RemoteLogSegmentMetadata segment, LogSegmentData data) {
        throw new AssertionError("new segments must be copied by coldlog");
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start) throws RemoteStorageException {
        return answer("log from " + start);
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int end)
            throws RemoteStorageException {
        return answer("log from " + start + " to " + end);
    }

    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        return answer(type.name());
    }

    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        answer("delete");
    }

    @Override
    public void close() {
        script.apply("close");
    }

    private InputStream answer(String call) throws RemoteStorageException {
        RemoteStorageException failure = script.apply(call);
        if (failure != null) {
            throw failure;
        }
        return new ByteArrayInputStream(call.getBytes(UTF_8));
    }
}
