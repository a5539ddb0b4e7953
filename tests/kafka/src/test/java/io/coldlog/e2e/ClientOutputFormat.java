package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.util.stream.Collectors.groupingBy;
import static java.util.stream.Collectors.joining;

import io.coldlog.harness.Entry;
import java.util.HexFormat;
import java.util.function.BiFunction;
import java.util.function.Function;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/**
 * The format in which a command-line client prints records.
 *
 * @param end the text that follows each record
 * @param partition the pattern that finds the partition number in a printed record
 * @param form the function that returns what the client prints for a partition's record
 */
record ClientOutputFormat(String end, Pattern partition, BiFunction<Integer, Entry, String> form) {
    /** The record separator. It is not a line break, since binary values contain those. */
    static final String END = "<end of record>";

    static final String KCAT_FORMAT = "%p %o %T %K:%k %S:%s %h" + END;
    private static final Pattern LEADING = Pattern.compile("^\\d+");

    static final ClientOutputFormat KCAT = new ClientOutputFormat(END, LEADING, ClientOutputFormat::kcat);
    static final ClientOutputFormat CONSOLE_CONSUMER =
            new ClientOutputFormat(END, Pattern.compile("(?<=Partition:)\\d+"), ClientOutputFormat::console);
    static final ClientOutputFormat HEX = new ClientOutputFormat("\n", LEADING, ClientOutputFormat::hex);

    void assertSame(ExpectedTopic expected, String output) {
        expected.assertSame(Stream.of(output.split(end)).collect(groupingBy(this::partitionOf)), form);
    }

    private int partitionOf(String record) {
        return Integer.parseInt(partition
                .matcher(record)
                .results()
                .findFirst()
                .map(MatchResult::group)
                .orElseThrow(() -> new AssertionError("not a record: " + record)));
    }

    private static String kcat(int partition, Entry entry) {
        Function<byte[], String> sized = field -> field == null ? "-1:" : field.length + ":" + raw(field);
        // kcat prints a header's value as a C string.
        String headers =
                headers(entry, "=", value -> value == null ? "NULL" : raw(value).split("\0", -1)[0]);
        return "%d %d %d %s %s %s"
                .formatted(
                        partition,
                        entry.offset(),
                        entry.timestamp(),
                        sized.apply(entry.keyBytes()),
                        sized.apply(entry.valueBytes()),
                        headers);
    }

    private static String console(int partition, Entry entry) {
        String headers = entry.headers().isEmpty() ? "NO_HEADERS" : headers(entry, ":", ClientOutputFormat::raw);
        return "CreateTime:%d\tPartition:%d\tOffset:%d\t%s\t%s\t%s"
                .formatted(
                        entry.timestamp(),
                        partition,
                        entry.offset(),
                        headers,
                        raw(entry.keyBytes()),
                        raw(entry.valueBytes()));
    }

    private static String hex(int partition, Entry entry) {
        Function<byte[], String> hex =
                field -> field == null ? "null" : HexFormat.of().formatHex(field);
        return "%d %d %d %s %s %s"
                .formatted(
                        partition,
                        entry.offset(),
                        entry.timestamp(),
                        hex.apply(entry.keyBytes()),
                        hex.apply(entry.valueBytes()),
                        headers(entry, "=", hex));
    }

    private static String headers(Entry entry, String separator, Function<byte[], String> value) {
        return entry.headers().stream()
                .map(header -> header.key() + separator + value.apply(header.value()))
                .collect(joining(","));
    }

    private static String raw(byte[] field) {
        return field == null ? "null" : new String(field, ISO_8859_1);
    }
}
