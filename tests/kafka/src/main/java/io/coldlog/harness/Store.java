package io.coldlog.harness;

import java.nio.file.Path;
import java.util.List;

/** A place for one new archive. */
public interface Store {
    /** The body of the store's table in coldlog's configuration. */
    String config();

    /** The keys under a prefix that ends in a slash, asked of the store itself and not of coldlog. */
    List<String> keys(String prefix) throws Exception;

    /** The same store, by another way. */
    default Store via(String endpoint) {
        Store direct = this;
        return new Store() {
            @Override
            public String config() {
                return direct.config().replaceFirst("endpoint = '.*'", "endpoint = '" + endpoint + "'");
            }

            @Override
            public List<String> keys(String prefix) throws Exception {
                return direct.keys(prefix);
            }
        };
    }

    /** {@code kind} is "directory", which goes under {@code dir}, or "s3". */
    static Store of(String kind, Path dir) {
        return switch (kind) {
            case "directory" -> new DirectoryStore(dir.resolve("store"));
            case "s3" -> new S3Store();
            default -> throw new IllegalArgumentException("no such kind of store: " + kind);
        };
    }
}
