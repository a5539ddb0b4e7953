package io.coldlog.hdfs;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.minikdc.MiniKdc;

/** A Kerberos KDC with principals for the servers and for one client, whose keytab is {@code DIR/coldlog.keytab}. */
final class Realm {
    private static final String CLIENT_SETTINGS = """
            [libdefaults]
            default_realm = COLDLOG.TEST
            ticket_lifetime = 6s
            udp_preference_limit = 1
            dns_lookup_kdc = false
            dns_lookup_realm = false
            dns_canonicalize_hostname = false
            qualify_shortname = ""
            rdns = false
            [realms]
            COLDLOG.TEST = {
              kdc = 127.0.0.1:%d
            }
            """;

    private Realm() {}

    /** Starts the KDC, writes the client's settings to {@code DIR/krb5.conf}, and configures the servers' logins. */
    static void start(Path dir, Configuration server) throws Exception {
        Properties settings = MiniKdc.createConf();
        settings.setProperty(MiniKdc.ORG_NAME, "COLDLOG");
        settings.setProperty(MiniKdc.ORG_DOMAIN, "TEST");
        settings.setProperty(MiniKdc.KDC_BIND_ADDRESS, "127.0.0.1");
        MiniKdc kdc = new MiniKdc(
                settings, Files.createDirectories(dir.resolve("kdc")).toFile());
        kdc.start();
        Path keytab = dir.resolve("servers.keytab");
        kdc.createPrincipal(keytab.toFile(), "hdfs/localhost", "HTTP/localhost");
        kdc.createPrincipal(dir.resolve("coldlog.keytab").toFile(), "coldlog");
        Files.writeString(dir.resolve("krb5.conf"), CLIENT_SETTINGS.formatted(kdc.getPort()));
        for (String role : new String[] {"namenode", "datanode"}) {
            server.set("dfs." + role + ".kerberos.principal", "hdfs/localhost@COLDLOG.TEST");
            server.set("dfs." + role + ".keytab.file", keytab.toString());
        }
        server.set("dfs.web.authentication.kerberos.principal", "HTTP/localhost@COLDLOG.TEST");
        server.set("dfs.web.authentication.kerberos.keytab", keytab.toString());
    }
}
