package io.coldlog.bench;

import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.SingleBrokerStack;

/**
 * The {@code cdc} part: measures {@code coldlog mirror --format debezium}, with its tables in the low-latency store.
 */
final class CdcPart {
    static final String MEMORY = "CDC mirror peak memory, MiB: ";

    private CdcPart() {}

    /** Runs the part. {@code rows} is the size of the smaller of its two tables. */
    static void run(int rows, int runs, Results results) throws Exception {
        try (SingleBrokerStack stack = new SingleBrokerStack("bench-cdc");
                PyIceberg python = new PyIceberg(stack.logs().resolve("pyiceberg.log"))) {
            stack.start(Project.kafkaVersion(), "s3");
            var cost = new CdcApplyTime(stack, python, results);
            for (int run = 0; run < runs; run++) {
                new LiveViewLag(stack, python, results).run("bank" + run);
                cost.run("small" + run, rows, "");
                cost.run("large" + run, rows * ReplayPart.SCALE, ReplayPart.SCALED);
            }
        }
    }
}
