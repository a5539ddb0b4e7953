package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.nio.file.Path;
import java.security.KeyStore;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;

/** A self-signed certificate and its key, both in PEM, made by the JDK's keytool. */
record TlsIdentity(String certificate, String key) {
    /** The lengths of the PKCS #8 header before a 2048-bit RSA key, and before a P-256 key from the JDK. */
    private static final int RSA_PREFIX = 26;

    private static final int EC_PREFIX = 28;

    /**
     * Generates an identity. {@code name} is a subject alternative name, such as {@code dns:a.test}. With
     * {@code legacyFormat}, the key is PKCS #1 or SEC 1.
     */
    static TlsIdentity make(Path dir, String alias, String name, String algorithm, boolean legacyFormat)
            throws Exception {
        Path file = dir.resolve(alias + ".p12");
        boolean rsa = algorithm.equals("RSA");
        var keytool = new ProcessBuilder(
                Path.of(System.getProperty("java.home"), "bin", "keytool").toString(), "-keystore", file.toString());
        keytool.command()
                .addAll(List.of("-J-XX:TieredStopAtLevel=1 -genkeypair -storepass password -alias %s -dname CN=%<s"
                        .concat(" -ext san=%s -keyalg %s %s")
                        .formatted(alias, name, algorithm, rsa ? "-keysize 2048" : "-groupname secp256r1")
                        .split(" ")));
        Process process = keytool.redirectErrorStream(true).start();
        String output = new String(process.getInputStream().readAllBytes());
        assertEquals(0, process.waitFor(), output);

        char[] password = "password".toCharArray();
        KeyStore store = KeyStore.getInstance(file.toFile(), password);
        byte[] key = store.getKey(alias, password).getEncoded();
        return new TlsIdentity(
                pem("CERTIFICATE", store.getCertificate(alias).getEncoded()),
                legacyFormat
                        ? pem(
                                algorithm + " PRIVATE KEY",
                                Arrays.copyOfRange(key, rsa ? RSA_PREFIX : EC_PREFIX, key.length))
                        : pem("PRIVATE KEY", key));
    }

    private static String pem(String label, byte[] der) {
        return "-----BEGIN %s-----\r\n%s\r\n-----END %1$s-----\r\n"
                .formatted(label, Base64.getMimeEncoder().encodeToString(der));
    }
}
