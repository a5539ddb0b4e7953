package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.List;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;

class LastFoundTest {
    private final LastFound last = new LastFound(PluginFixture.SEGMENT, 0);

    @Test
    void itAnswersOnlyForTheOffsetsOfEachOfItsEpochs() {
        assertEquals(LongStream.range(100, 150).boxed().toList(), answered(2));
        assertEquals(LongStream.range(150, 200).boxed().toList(), answered(5));
        List.of(1, 3, 6).forEach(epoch -> assertEquals(List.of(), answered(epoch)));
    }

    @Test
    void itExpires() {
        assertFalse(last.answers(2, 100, LastFound.GOOD_FOR_NS));
    }

    private List<Long> answered(int epoch) {
        return LongStream.range(0, 300)
                .filter(offset -> last.answers(epoch, offset, 1))
                .boxed()
                .toList();
    }
}
