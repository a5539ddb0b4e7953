package io.coldlog.kafka;

import io.coldlog.internal.v1.ReadRequest;
import io.grpc.StatusException;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import org.apache.kafka.common.utils.Utils;

/** The bytes of one {@code Read} call, checked against the number asked for. */
final class RangeRead implements AutoCloseable {
    private final Call<ReadRequest, InputStream> call;
    private long remaining;
    private InputStream reply = InputStream.nullInputStream();

    RangeRead(Call<ReadRequest, InputStream> call, long length) {
        this.call = call;
        remaining = length;
    }

    boolean hasRemaining() {
        return remaining > 0;
    }

    /** Reads at least one byte. */
    int read(byte[] into, int offset, int length) throws IOException, StatusException {
        while (reply.available() == 0) {
            reply.close();
            InputStream next = call.receive();
            if (next == null) {
                throw new EOFException("the sidecar's stream ended " + remaining + " bytes early");
            }
            reply = next;
            if (reply.available() > remaining) {
                throw new IOException("the sidecar sent more bytes than were asked for");
            }
        }
        int count = reply.read(into, offset, length);
        remaining -= count;
        return count;
    }

    @Override
    public void close() {
        Utils.closeQuietly(reply, "a reply");
        call.close();
    }
}
