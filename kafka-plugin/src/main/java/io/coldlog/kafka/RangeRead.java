package io.coldlog.kafka;

import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.ReadRequest;
import io.coldlog.kafka.ReadReplyMarshaller.Reply;
import io.grpc.StatusException;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.util.List;
import org.apache.kafka.common.utils.Utils;

/** Reads the bytes of one {@code Read} call, and checks that the sidecar sends exactly as many as were requested. */
final class RangeRead implements AutoCloseable {
    private final BlockingCall<ReadRequest, Reply> call;
    private long remaining;
    private Reply reply = new Reply(InputStream.nullInputStream(), List.of());

    RangeRead(BlockingCall<ReadRequest, Reply> call, long length) {
        this.call = call;
        remaining = length;
    }

    boolean hasRemaining() {
        return remaining > 0;
    }

    /** Reads at least one byte, or returns 0 if the sidecar ended the call by sharing cache {@link #files}. */
    int read(byte[] into, int offset, int length) throws IOException, StatusException {
        while (reply.data.available() == 0) {
            reply.close();
            Reply next = call.receive();
            if (next == null) {
                throw new EOFException("the sidecar's stream ended " + remaining + " bytes early");
            }
            reply = next;
            if (!files().isEmpty()) {
                remaining = 0;
                return 0;
            }
            if (reply.data.available() > remaining) {
                throw new IOException("the sidecar sent more bytes than were asked for");
            }
        }
        int count = reply.data.read(into, offset, length);
        remaining -= count;
        return count;
    }

    /** Returns the cache files that the latest reply shared, if any. */
    List<BlockFile> files() {
        return reply.files;
    }

    @Override
    public void close() {
        Utils.closeQuietly(reply, "a reply");
        call.close();
    }
}
