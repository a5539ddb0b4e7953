package io.coldlog.hdfs;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.crypto.key.kms.server.MiniKMS;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.DFSTestUtil;
import org.apache.hadoop.hdfs.DistributedFileSystem;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.protocol.DatanodeID;
import org.apache.hadoop.hdfs.server.datanode.DataNode;

/**
 * Runs an HDFS cluster on loopback for the tests.
 *
 * <p>{@code Cluster KIND DIR} starts the cluster, writes client settings to {@code DIR/hdfs-site.xml} and prints
 * {@code ready URL}. Every kind except {@code plain} then reads one command per line from standard input, prints
 * {@code done} after each, and exits at the end of its input.
 */
public final class Cluster {
    private static final String CODING = "RS-3-2-1024k";

    private final Path dir;
    private final Configuration server = new HdfsConfiguration();
    private final Configuration client = new Configuration(false);
    private MiniDFSCluster cluster;
    private DatanodeID stoppedId;
    private MiniDFSCluster.DataNodeProperties stopped;

    private Cluster(Path dir) {
        this.dir = dir;
        server.set("hadoop.tmp.dir", dir.resolve("tmp").toString());
        server.set("dfs.datanode.hostname", "127.0.0.1");
        server.set("dfs.heartbeat.interval", "1");
        server.set("dfs.namenode.redundancy.interval.seconds", "1");
        // With so few DataNodes, the NameNode must not skip a busy one.
        server.set("dfs.namenode.redundancy.considerLoad", "false");
    }

    public static void main(String[] arguments) {
        try {
            new Cluster(Files.createDirectories(Path.of(arguments[1]))).run(arguments[0]);
            Runtime.getRuntime().halt(0);
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private void run(String kind) throws Exception {
        if (!kind.equals("plain")) {
            // A small block size makes even small objects span blocks.
            server.set("dfs.blocksize", "4m");
        }
        String url = switch (kind) {
            case "plain" -> start(1);
            case "replicated" -> start(2);
            case "throttling" -> startThrottling();
            case "ha" -> startHighAvailability();
            case "datanode" -> joinHighAvailability();
            case "kerberos" -> startSecure();
            case "coded" -> startCoded();
            default -> throw new IllegalArgumentException(kind);
        };
        if (!kind.equals("datanode")) {
            write(client, dir.resolve("hdfs-site.xml"));
        }
        System.out.println("ready " + url);
        if (kind.equals("plain")) {
            System.out.println("also webhdfs://127.0.0.1:"
                    + cluster.getNameNode().getHttpAddress().getPort() + "/");
            Thread.currentThread().join();
        }
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String command; (command = commands.readLine()) != null; ) {
            runCommand(command);
            System.out.println("done");
        }
    }

    private void runCommand(String command) throws Exception {
        switch (command) {
            case "fail over" -> {
                cluster.transitionToStandby(0);
                cluster.transitionToActive(1);
            }
            case "stop the active" -> {
                cluster.shutdownNameNode(1);
                cluster.transitionToActive(0);
            }
            case "restart" -> cluster.restartNameNode(true);
            case "stop a datanode" -> {
                stoppedId = cluster.getDataNodes().get(0).getDatanodeId();
                stopped = cluster.stopDataNode(0);
            }
            case "mark it dead" -> cluster.setDataNodeDead(stoppedId);
            case "start it again" -> {
                cluster.restartDataNode(stopped);
                cluster.waitActive();
            }
            case "throttle create", "throttle addBlock", "throttle complete", "throttle getListing" ->
                ThrottlingScheduler.throttle(command.substring("throttle ".length()));
            case "check that it throttled" -> ThrottlingScheduler.checkThrottled();
            default -> throw new IllegalArgumentException(command);
        }
    }

    private MiniDFSCluster.Builder builder() {
        return new MiniDFSCluster.Builder(server, dir.resolve("data").toFile());
    }

    private String start(int dataNodes) throws Exception {
        cluster = builder().numDataNodes(dataNodes).build();
        cluster.waitActive();
        createWorldWritable("/");
        return "hdfs://127.0.0.1:" + cluster.getNameNodePort();
    }

    private String startThrottling() throws Exception {
        // These settings are named after the NameNode's configured port, which is 0 for any free port.
        server.set("ipc.0.backoff.enable", "true");
        server.set("ipc.0.scheduler.impl", ThrottlingScheduler.class.getName());
        return start(1);
    }

    /** Starts two NameNodes. Their DataNode runs as a separate process, so that a test can suspend it. */
    private String startHighAvailability() throws Exception {
        cluster = builder()
                .nnTopology(MiniDFSNNTopology.simpleHATopology())
                .numDataNodes(0)
                .build();
        for (int node = 0; node < 2; node++) {
            // The builder caps this at the number of its own DataNodes.
            cluster.getConfiguration(node).set("dfs.replication", "1");
            cluster.restartNameNode(node, false);
        }
        cluster.transitionToActive(0);
        createWorldWritable("/");
        client.set("dfs.nameservices", "pair");
        client.set("dfs.ha.namenodes.pair", "0,1");
        for (int node = 0; node < 2; node++) {
            client.set("dfs.namenode.rpc-address.pair." + node, "127.0.0.1:" + cluster.getNameNodePort(node));
        }
        return "hdfs://pair";
    }

    private String joinHighAvailability() throws Exception {
        server.addResource(dir.resolve("hdfs-site.xml").toUri().toURL());
        server.set("dfs.datanode.data.dir", dir.resolve("blocks").toUri().toString());
        for (String address : new String[] {"address", "http.address", "ipc.address"}) {
            server.set("dfs.datanode." + address, "127.0.0.1:0");
        }
        DataNode node = DataNode.createDataNode(new String[0], server);
        while (!node.isDatanodeFullyStarted(true)) {
            Thread.sleep(50);
        }
        return "hdfs://pair";
    }

    /** Starts a cluster with Kerberos, wire encryption, and an encryption zone at /zone. */
    private String startSecure() throws Exception {
        Realm.start(dir, server);
        for (Configuration side : new Configuration[] {server, client}) {
            side.set("hadoop.security.authentication", "kerberos");
            side.set("hadoop.rpc.protection", "privacy");
            side.set("dfs.data.transfer.protection", "privacy");
            side.set("dfs.encrypt.data.transfer.cipher.suites", "AES/CTR/NoPadding");
        }
        server.set("dfs.block.access.token.enable", "true");
        // This lets the unused web UI start without a certificate.
        server.set("ignore.secure.ports.for.testing", "true");
        startKms();
        String url = start(1);
        DFSTestUtil.createKey("zone", cluster, server);
        files().createEncryptionZone(createWorldWritable("/zone"), "zone");
        return url;
    }

    private String startCoded() throws Exception {
        String url = start(5);
        files().enableErasureCodingPolicy(CODING);
        files().setErasureCodingPolicy(createWorldWritable("/coded"), CODING);
        return url;
    }

    private void startKms() throws Exception {
        Path home = Files.createDirectories(dir.resolve("kms"));
        Configuration settings = new Configuration(false);
        settings.set("hadoop.kms.key.provider.uri", "jceks://file@" + home.resolve("keys"));
        settings.set("hadoop.kms.authentication.type", "kerberos");
        settings.set("hadoop.kms.authentication.kerberos.name.rules", "DEFAULT");
        for (String part : new String[] {"principal", "keytab"}) {
            settings.set(
                    "hadoop.kms.authentication.kerberos." + part,
                    server.get("dfs.web.authentication.kerberos." + part));
        }
        write(settings, home.resolve("kms-site.xml"));
        // The KMS configures this process's login from its own copy of the client settings.
        write(client, home.resolve("core-site.xml"));
        MiniKMS kms = new MiniKMS.Builder().setKmsConfDir(home.toFile()).build();
        kms.start();
        String provider = "kms://" + kms.getKMSUrl().toExternalForm().replace("://", "@");
        server.set("hadoop.security.key.provider.path", provider);
        client.set("hadoop.security.key.provider.path", provider);
    }

    private DistributedFileSystem files() throws Exception {
        return cluster.getFileSystem(0);
    }

    private org.apache.hadoop.fs.Path createWorldWritable(String name) throws Exception {
        var path = new org.apache.hadoop.fs.Path(name);
        files().mkdirs(path);
        files().setPermission(path, new FsPermission("777"));
        return path;
    }

    private static void write(Configuration settings, Path file) throws Exception {
        try (OutputStream out = Files.newOutputStream(file)) {
            settings.writeXml(out);
        }
    }
}
