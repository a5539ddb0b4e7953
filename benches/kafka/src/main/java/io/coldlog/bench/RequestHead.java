package io.coldlog.bench;

import java.net.URI;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/** The request line and the headers of an HTTP request to a path-style S3 endpoint. Header names are in lower case. */
record RequestHead(String method, URI target, Map<String, String> headers) {
    static RequestHead parse(String text) {
        List<String> lines = text.strip().lines().toList();
        String[] requestLine = lines.get(0).split(" ");
        Map<String, String> headers = new HashMap<>();
        for (String line : lines.subList(1, lines.size())) {
            String[] header = line.split(":", 2);
            headers.put(header[0].toLowerCase(Locale.ROOT), header[1].strip());
        }
        return new RequestHead(requestLine[0], URI.create(requestLine[1]), headers);
    }

    /** Returns the object's key, which is empty in a request for the bucket. */
    String key() {
        String[] path = target.getPath().split("/", 3);
        return path.length < 3 ? "" : path[2];
    }

    boolean isGetObject() {
        String query = target.getQuery();
        return method.equals("GET") && !key().isEmpty() && (query == null || query.equals("x-id=GetObject"));
    }

    long bodyBytes() {
        if (headers.containsKey("transfer-encoding")) {
            throw new UnsupportedOperationException("the far store needs a Content-Length in " + method + " " + target);
        }
        return Long.parseLong(headers.getOrDefault("content-length", "0"));
    }
}
