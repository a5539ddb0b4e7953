package io.coldlog.bench;

import io.coldlog.harness.Await;
import java.io.IOException;

/**
 * The downloads from MinIO and the cheap store together. The stores count them, so they are counted the same way for
 * every backend. {@code cheapBytes} is the part of {@code sentBytes} that came from the cheap store's own files.
 */
record Traffic(double gets, double sentBytes, double cheapBytes) {
    private static final long QUIET_MS = 300;

    /** Returns the total traffic after downloads have stopped, so that unused read-ahead is counted too. */
    static Traffic settled() throws Exception {
        Traffic[] last = {now()};
        Await.until("the downloads to stop", () -> {
            Thread.sleep(QUIET_MS);
            Traffic before = last[0];
            last[0] = now();
            return last[0].since(before).sentBytes() < Backlog.MIB / 8;
        });
        return last[0];
    }

    private static Traffic now() throws IOException, InterruptedException {
        Traffic minio = Minio.traffic();
        ObjectFiles files = CheapStore.SERVER.files;
        long cheapBytes = files.sentBytes.sum();
        return new Traffic(minio.gets + files.gets.sum(), minio.sentBytes + cheapBytes, cheapBytes);
    }

    Traffic since(Traffic before) {
        return new Traffic(gets - before.gets, sentBytes - before.sentBytes, cheapBytes - before.cheapBytes);
    }
}
