package io.coldlog.hdfs;

import java.util.concurrent.atomic.AtomicInteger;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.ipc.DefaultRpcScheduler;
import org.apache.hadoop.ipc.Schedulable;

/** An RPC scheduler that makes the NameNode reject chosen calls as if it were overloaded. */
public final class ThrottlingScheduler extends DefaultRpcScheduler {
    /** The number of calls to reject, which is more than the attempts that coldlog makes for an ordinary failure. */
    private static final int CALLS = 5;

    private static final AtomicInteger callsLeft = new AtomicInteger();
    private static volatile String method = "";

    public ThrottlingScheduler(int priorityLevels, String namespace, Configuration settings) {
        super(priorityLevels, namespace, settings);
    }

    static void throttle(String name) {
        method = name;
        // After one failure to close a file, coldlog closes it by lease recovery.
        callsLeft.set(name.equals("complete") ? 1 : CALLS);
    }

    static void checkThrottled() {
        if (callsLeft.get() > 0) {
            throw new IllegalStateException(callsLeft + " calls of " + method + " never came");
        }
    }

    @Override
    public boolean shouldBackOff(Schedulable call) {
        return call.toString().contains("ClientProtocol." + method + " ") && callsLeft.getAndDecrement() > 0;
    }
}
