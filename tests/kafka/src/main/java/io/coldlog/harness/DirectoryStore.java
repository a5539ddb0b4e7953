package io.coldlog.harness;

import com.google.gson.JsonPrimitive;
import java.nio.file.Path;
import java.util.List;

/** A store in a local directory. */
record DirectoryStore(Path root) implements Store {
    @Override
    public String config() {
        // A JSON string is a TOML string too.
        return "url = " + new JsonPrimitive(root.toString());
    }

    @Override
    public List<String> keys(String prefix) {
        return Dirs.files(root.resolve(prefix)).stream()
                .map(file -> root.relativize(file).toString())
                .toList();
    }
}
