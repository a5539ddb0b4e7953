package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Topic;
import java.nio.file.Files;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests the checks that {@code coldlog doctor} makes on a mirror's brokers. */
class MirrorDoctorTest extends MirrorTest {
    @Test
    void doctorLogsInReachesEachBrokerAndFetches() throws Exception {
        Topic topic = newTopic();
        produce(topic, 10);
        Files.writeString(dir.resolve("ca.pem"), shared.identity().certificate());
        archive.configure("""
                [brokers]
                bootstrap = ['%s']
                ca_file = 'ca.pem'
                mechanism = 'PLAIN'
                credentials_file = 'login'
                [[tables]]
                topics = ['%s', 'absent']
                """.formatted(shared.securedAddress(), topic.name()));

        Files.writeString(dir.resolve("login"), MirrorFixture.USER + ":" + MirrorFixture.PASSWORD + "x");
        archive.failure("doctor");
        assertMentions(
                Files.readString(dir.resolve("command.out")),
                List.of("FAILED list topics", "Authentication failed", "credentials_file in [brokers]"));

        Files.writeString(dir.resolve("login"), MirrorFixture.USER + ":" + MirrorFixture.PASSWORD);
        assertMentions(
                archive.text("doctor"),
                List.of("ok each broker 1 reached", "ok fetch " + topic.name() + "\n", "absent is not on the brokers"));
    }

    private static void assertMentions(String report, List<String> texts) {
        assertTrue(texts.stream().allMatch(report.replaceAll(" +", " ")::contains), report);
    }
}
