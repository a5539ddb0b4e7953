package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.List;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;

class FoundTest {
    private final Found found = new Found(PluginFixture.SEGMENT, 2, 110, 130, 0);

    @Test
    void itAnswersOnlyWhereTheSidecarSaidSoThoughTheSegmentHasMore() {
        assertEquals(LongStream.range(110, 130).boxed().toList(), answered(2));
        List.of(1, 3, 5).forEach(epoch -> assertEquals(List.of(), answered(epoch)));
    }

    @Test
    void itExpires() {
        assertFalse(found.answers(2, 110, Found.GOOD_FOR_NS));
    }

    private List<Long> answered(int epoch) {
        return LongStream.range(0, 300)
                .filter(offset -> found.answers(epoch, offset, 1))
                .boxed()
                .toList();
    }
}
