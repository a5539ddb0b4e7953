package io.coldlog.e2e;

import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.e2e.GroupMember.Received;
import io.coldlog.harness.Endpoint;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.Node;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests consumer groups on the replay endpoint, with Java consumers. */
class EndpointGroupsTest extends EndpointTest {
    private final Received received = new Received();

    @ParameterizedTest
    @ValueSource(classes = {RangeAssignor.class, CooperativeStickyAssignor.class})
    void twoMembersGetEachRecordOnceAcrossRebalances(Class<?> assignor) throws Exception {
        ExpectedTopic orders = fixture.committedOrders();
        String group = "pair-" + assignor.getSimpleName();
        Map<String, String> endpoint = at(startEndpoint());
        // Poll one record at a time, so that plenty are left after each rebalance.
        var settings =
                with(endpoint, Map.of("partition.assignment.strategy", assignor.getName(), "max.poll.records", "1"));
        try (GroupMember stays = new GroupMember(settings, group, orders, received)) {
            try (GroupMember leaves = new GroupMember(settings, group, orders, received)) {
                leaves.readTo(1_000);
                GroupMember.pollUntil(
                        "both to have partitions", () -> allAreAssigned(orders, stays, leaves), stays, leaves);
                assertStable(endpoint, group, 2);
                int more = received.count() + 1_000;
                assertTrue(more < orders.count());
                GroupMember.pollUntil("both to read", () -> received.count() >= more, stays, leaves);
            }
            GroupMember.pollUntil("one to have it all", () -> allAreAssigned(orders, stays), stays);
            assertStable(endpoint, group, 1);
            stays.readTo(orders.count());
        }
        received.assertSameAs(orders);
    }

    @Test
    void committedOffsetsSurviveAKill() throws Exception {
        ExpectedTopic payments = fixture.payments();
        Endpoint endpoint = startEndpoint();
        var settings = with(at(endpoint), Map.of("enable.auto.commit", "false"));
        try (GroupMember before = new GroupMember(settings, "killed", payments, received)) {
            before.readTo(payments.count() / 2);
            before.consumer.commitSync();
            endpoint.start();
        }
        try (GroupMember after = new GroupMember(settings, "killed", payments, received)) {
            after.readTo(payments.count());
        }
        received.assertSameAs(payments);
    }

    @Test
    void aMemberJoinsAgainByItselfAfterAKill() throws Exception {
        ExpectedTopic payments = fixture.payments();
        Endpoint endpoint = startEndpoint();
        // With at most one fetch buffered, the consumer cannot finish without the restarted endpoint.
        var settings = with(at(endpoint), Map.of("max.partition.fetch.bytes", "1"));
        try (GroupMember member = new GroupMember(settings, "rejoins", payments, received)) {
            member.readTo(1_000);
            member.consumer.commitSync();
            member.consumer.pause(payments.ids());
            endpoint.start();
            // The consumer loses its partitions when it rejoins, which also clears the pause.
            member.readTo(payments.count());
        }
        received.assertSameAs(payments);
        assertEquals(payments.ends(), committed(settings, "rejoins"));
    }

    @Test
    void anAdminListsResetsAndDeletesAGroup() throws Exception {
        ExpectedTopic payments = fixture.payments();
        Map<String, String> settings = at(startEndpoint());
        GroupMember.assertReadsWholeTopic(settings, "managed", payments);
        assertEquals(payments.ends(), committed(settings, "managed"));
        try (Admin admin = admin(settings)) {
            assertTrue(groups(admin).contains("managed"));
            var partition = payments.ids().get(1);
            admin.alterConsumerGroupOffsets("managed", Map.of(partition, new OffsetAndMetadata(7)))
                    .all()
                    .get();
            assertEquals(7, committed(settings, "managed").get(partition));

            admin.deleteConsumerGroups(List.of("managed")).all().get();
            assertEquals(Map.of(), committed(settings, "managed"));
            assertFalse(groups(admin).contains("managed"));
        }
    }

    @Test
    void twoNodesSplitPartitionsAndGroups() throws Exception {
        List<Endpoint> nodes = startTwoNodes();
        Set<String> both = nodes.stream().map(Endpoint::address).collect(toSet());
        ExpectedTopic orders = fixture.committedOrders();
        List<String> groups =
                IntStream.range(0, 6).mapToObj(number -> "split-" + number).toList();
        for (int i = 0; i < groups.size(); i++) {
            GroupMember.assertReadsWholeTopic(at(nodes.get(i / 3)), groups.get(i), orders);
        }
        for (Endpoint node : nodes) {
            try (Admin admin = admin(at(node))) {
                var topic = admin.describeTopics(List.of("orders"))
                        .allTopicNames()
                        .get()
                        .get("orders");
                assertEquals(both, addresses(topic.partitions().stream().map(each -> each.leader())));
                var described = admin.describeConsumerGroups(groups).all().get().values();
                assertEquals(both, addresses(described.stream().map(each -> each.coordinator())));
                assertTrue(groups(admin).containsAll(groups));
            }
        }
    }

    /** Returns true if each member has partitions, and every partition is assigned. */
    private static boolean allAreAssigned(ExpectedTopic topic, GroupMember... members) {
        int[] counts = Stream.of(members)
                .mapToInt(each -> each.consumer.assignment().size())
                .toArray();
        return IntStream.of(counts).allMatch(count -> count > 0)
                && IntStream.of(counts).sum() == topic.ids().size();
    }

    private static void assertStable(Map<String, String> settings, String group, int members) throws Exception {
        try (Admin admin = admin(settings)) {
            var described =
                    admin.describeConsumerGroups(List.of(group)).all().get().get(group);
            assertEquals(GroupState.STABLE, described.groupState());
            assertEquals(members, described.members().size());
            described
                    .members()
                    .forEach(member ->
                            assertFalse(member.assignment().topicPartitions().isEmpty()));
        }
    }

    private static List<String> groups(Admin admin) throws Exception {
        return admin.listGroups().all().get().stream()
                .map(GroupListing::groupId)
                .toList();
    }

    private static Set<String> addresses(Stream<Node> nodes) {
        return nodes.map(node -> node.host() + ":" + node.port()).collect(toSet());
    }
}
