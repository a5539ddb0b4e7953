package io.coldlog.kafka;

import com.google.protobuf.CodedInputStream;
import com.google.protobuf.WireFormat;
import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.ReadRequest;
import io.coldlog.internal.v1.ReadResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Detachable;
import io.grpc.KnownLength;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.util.List;

/**
 * Parses each {@code Read} reply into a stream that is backed by the network buffers. The bytes are then copied once,
 * into the broker's array, whereas the generated parser would copy them three times.
 */
final class ReadReplyMarshaller implements MethodDescriptor.Marshaller<ReadReplyMarshaller.Reply> {
    /**
     * One reply, with segment bytes or shared cache files. {@code data.available()} is the exact number of bytes left.
     */
    static final class Reply implements Closeable {
        final InputStream data;
        final List<BlockFile> files;

        Reply(InputStream data, List<BlockFile> files) {
            this.data = data;
            this.files = files;
        }

        @Override
        public void close() throws IOException {
            data.close();
        }
    }

    /** The {@code Read} method, with this marshaller for its replies. */
    static final MethodDescriptor<ReadRequest, Reply> METHOD = SegmentsGrpc.getReadMethod().toBuilder(
                    SegmentsGrpc.getReadMethod().getRequestMarshaller(), new ReadReplyMarshaller())
            .build();

    private static final int DATA_TAG = ReadResponse.DATA_FIELD_NUMBER << 3 | WireFormat.WIRETYPE_LENGTH_DELIMITED;
    private static final int MAX_PREFIX_BYTES = 11;

    private ReadReplyMarshaller() {}

    @Override
    public Reply parse(InputStream message) {
        try {
            if (message instanceof Detachable && message instanceof KnownLength && message.markSupported()) {
                message.mark(MAX_PREFIX_BYTES);
                if (message.read() == DATA_TAG
                        && CodedInputStream.readRawVarint32(message.read(), message) == message.available()) {
                    return new Reply(((Detachable) message).detach(), List.of());
                }
                // The reply has other fields, such as files or a newer sidecar's, so use the generated parser.
                message.reset();
            }
            ReadResponse reply = ReadResponse.parseFrom(message);
            return new Reply(reply.getData().newInput(), reply.getFilesList());
        } catch (IOException e) {
            throw Status.INTERNAL
                    .withDescription("malformed reply")
                    .withCause(e)
                    .asRuntimeException();
        }
    }

    @Override
    public InputStream stream(Reply reply) {
        throw new UnsupportedOperationException("a client sends no replies");
    }
}
