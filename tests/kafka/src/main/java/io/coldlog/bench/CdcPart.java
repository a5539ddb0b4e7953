package io.coldlog.bench;

import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Stack;

/** {@code coldlog mirror --format debezium}, with its tables in the near store. */
final class CdcPart {
    static final String MEMORY = "Database mirror's memory, MiB: ";

    private CdcPart() {}

    /** {@code rows} is the smaller table's. */
    static void run(int rows, int runs, Results results) throws Exception {
        try (Stack stack = new Stack("bench-cdc");
                PyIceberg python = new PyIceberg(stack.logs().resolve("pyiceberg.log"))) {
            stack.start(Project.kafkaVersion(), "s3");
            var cost = new ApplyCost(stack, python, results);
            for (int run = 0; run < runs; run++) {
                new LiveViewLag(stack, python, results).run("bank" + run);
                cost.run("small" + run, rows, "");
                cost.run("large" + run, rows * ReplayPart.SCALE, ReplayPart.SCALED);
            }
        }
    }
}
