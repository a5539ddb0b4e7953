package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.List;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;

/** Tests which offsets a cached lookup covers, and for how long. */
class CachedLookupTest {
    private final CachedLookup lookup = new CachedLookup(PluginFixture.SEGMENT, 2, 110, 130, 0);

    @Test
    void coversOnlyTheRangeThatTheSidecarReturned() {
        assertEquals(LongStream.range(110, 130).boxed().toList(), coveredOffsets(2));
        List.of(1, 3, 5).forEach(epoch -> assertEquals(List.of(), coveredOffsets(epoch)));
    }

    @Test
    void expiresAfterItsTtl() {
        assertFalse(lookup.covers(2, 110, CachedLookup.TTL_NS));
    }

    private List<Long> coveredOffsets(int epoch) {
        return LongStream.range(0, 300)
                .filter(offset -> lookup.covers(epoch, offset, 1))
                .boxed()
                .toList();
    }
}
