package io.coldlog.harness;

import java.nio.file.Path;
import java.util.List;

/** An empty location for one test's archive: a directory or an S3 prefix. */
public interface Store {
    /** Returns the body of the store's table in coldlog's configuration file. */
    String config();

    /** Lists the keys under a prefix that ends in a slash, directly from the store and not through coldlog. */
    List<String> keys(String prefix) throws Exception;

    /** Returns the same store, reached through another endpoint such as a proxy. */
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

    /** Creates a store. {@code kind} is "s3", or "directory" for a directory under {@code dir}. */
    static Store of(String kind, Path dir) {
        return switch (kind) {
            case "directory" -> new DirectoryStore(dir.resolve("store"));
            case "s3" -> new S3Store();
            default -> throw new IllegalArgumentException("no such kind of store: " + kind);
        };
    }
}
