package io.coldlog.kafka;

import java.io.ByteArrayInputStream;
import java.nio.ByteBuffer;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.PrivateKey;
import java.security.PublicKey;
import java.security.Signature;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Parses PEM certificates and keys as OpenSSL and cert-manager write them. The JDK's exceptions are discarded, because
 * their messages may quote a key.
 */
final class Pem {
    private static final Pattern CERTIFICATE = Pattern.compile("-----BEGIN CERTIFICATE-----([^-]+)-----END");
    private static final Pattern KEY = Pattern.compile("-----BEGIN (RSA |EC )?PRIVATE KEY-----([^-]+)-----END");
    private static final byte[] DER_ZERO = {2, 1, 0};
    private static final int DER_OCTETS = 4;
    private static final int DER_SEQUENCE = 0x30;

    private Pem() {}

    /** Parses every certificate in the text. Fails if there is none, or if one is malformed. */
    static X509Certificate[] certificates(String text) throws GeneralSecurityException {
        List<X509Certificate> found = new ArrayList<>();
        try {
            for (Matcher block = CERTIFICATE.matcher(text); block.find(); ) {
                var der = new ByteArrayInputStream(Base64.getMimeDecoder().decode(block.group(1)));
                found.add((X509Certificate)
                        CertificateFactory.getInstance("X.509").generateCertificate(der));
            }
        } catch (GeneralSecurityException | IllegalArgumentException e) {
            found.clear();
        }
        if (found.isEmpty()) {
            throw new GeneralSecurityException("it should hold certificates in PEM");
        }
        return found.toArray(X509Certificate[]::new);
    }

    /** Parses a PKCS #8, PKCS #1 or SEC 1 private key, and checks that it matches {@code publicKey}. */
    static PrivateKey privateKey(String text, PublicKey publicKey) throws GeneralSecurityException {
        Matcher block = KEY.matcher(text);
        if (!block.find()) {
            throw new GeneralSecurityException("it should hold a private key in PEM, with no passphrase");
        }
        var mismatch = new GeneralSecurityException("it is not the key of the first certificate");
        try {
            byte[] der = Base64.getMimeDecoder().decode(block.group(2));
            if (block.group(1) != null) {
                // The JDK reads only PKCS #8, which is the older format prefixed with an algorithm identifier.
                der = der(DER_SEQUENCE, DER_ZERO, algorithmOf(publicKey), der(DER_OCTETS, der));
            }
            PrivateKey key =
                    KeyFactory.getInstance(publicKey.getAlgorithm()).generatePrivate(new PKCS8EncodedKeySpec(der));
            if (arePair(key, publicKey)) {
                return key;
            }
        } catch (GeneralSecurityException | IllegalArgumentException e) {
            throw mismatch;
        }
        throw mismatch;
    }

    private static boolean arePair(PrivateKey key, PublicKey publicKey) throws GeneralSecurityException {
        Map<String, String> schemes = Map.of("RSA", "SHA256withRSA", "EC", "SHA256withECDSA");
        Signature signature = Signature.getInstance(schemes.getOrDefault(key.getAlgorithm(), key.getAlgorithm()));
        signature.initSign(key);
        byte[] signed = signature.sign();
        signature.initVerify(publicKey);
        return signature.verify(signed);
    }

    /**
     * Returns the algorithm identifier, the first element of the key's SubjectPublicKeyInfo. For RSA and named curves,
     * its length fits in one byte.
     */
    private static byte[] algorithmOf(PublicKey key) {
        byte[] info = key.getEncoded();
        int start = info[1] < 0 ? 2 + (info[1] & 0x7f) : 2;
        return Arrays.copyOfRange(info, start, start + 2 + info[start + 1]);
    }

    private static byte[] der(int tag, byte[]... parts) {
        int length = Arrays.stream(parts).mapToInt(part -> part.length).sum();
        ByteBuffer out = ByteBuffer.allocate(4 + length).put((byte) tag);
        if (length > 0xff) {
            out.put((byte) 0x82).put((byte) (length >> 8));
        } else if (length > 0x7f) {
            out.put((byte) 0x81);
        }
        out.put((byte) length);
        Arrays.stream(parts).forEach(out::put);
        return Arrays.copyOf(out.array(), out.position());
    }
}
