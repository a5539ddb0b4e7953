package io.coldlog.bench;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import io.coldlog.harness.Dirs;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.LongAdder;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Copies of objects that never change, from which a {@link FarStore} answers GETs. It sends them with {@code sendfile},
 * which takes almost no CPU.
 */
final class ObjectFiles {
    private static final Pattern RANGE = Pattern.compile("bytes=(\\d+)-(\\d*)");

    final LongAdder gets = new LongAdder();
    final LongAdder sentBytes = new LongAdder();
    private final Map<String, FileChannel> files = new ConcurrentHashMap<>();

    /** The bytes that a request asks for. The end is exclusive. */
    record Range(FileChannel file, long start, long end, boolean isPartial) {}

    /** Opens the files in {@code dir}, whose paths are the objects' keys. They may be deleted afterward. */
    void open(Path dir) throws IOException {
        for (Path file : Dirs.files(dir)) {
            files.put(dir.relativize(file).toString(), FileChannel.open(file));
        }
    }

    void clear() throws IOException {
        for (String key : files.keySet()) {
            files.remove(key).close();
        }
    }

    /** Returns the bytes that answer an unconditional GET, or nothing if MinIO has to answer the request. */
    Optional<Range> find(RequestHead request) throws IOException {
        FileChannel file = files.get(request.key());
        boolean isConditional = request.headers().keySet().stream().anyMatch(name -> name.startsWith("if-"));
        if (file == null || !request.isGetObject() || isConditional) {
            return Optional.empty();
        }
        String header = request.headers().get("range");
        Matcher range = RANGE.matcher(header == null ? "bytes=0-" : header);
        if (!range.matches()) {
            return Optional.empty();
        }
        long start = Long.parseLong(range.group(1));
        long last = range.group(2).isEmpty() ? Long.MAX_VALUE : Long.parseLong(range.group(2));
        long end = Math.min(last, file.size() - 1) + 1;
        return start < end ? Optional.of(new Range(file, start, end, header != null)) : Optional.empty();
    }

    /** Sends the whole reply, and counts it. */
    void send(Range range, SocketChannel client, Pacer pacer) throws IOException {
        gets.increment();
        String status = range.isPartial
                ? "206 Partial Content\r\nContent-Range: bytes " + range.start + "-" + (range.end - 1) + "/"
                        + range.file.size()
                : "200 OK";
        String head = "HTTP/1.1 " + status + "\r\nContent-Length: " + (range.end - range.start) + "\r\n\r\n";
        client.write(ISO_8859_1.encode(head));
        for (long at = range.start; at < range.end; ) {
            long pieceEnd = Math.min(range.end, at + FarConnection.PIECE_BYTES);
            pacer.await(pieceEnd - at);
            // Counting first ensures that a client never has bytes that are not counted.
            sentBytes.add(pieceEnd - at);
            while (at < pieceEnd) {
                at += range.file.transferTo(at, pieceEnd - at, client);
            }
        }
    }
}
