//! Tests of the group state machine.

use ResponseError::*;

use super::*;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);

fn profile(protocols: &[&str]) -> MemberProfile {
    MemberProfile {
        instance_id: None,
        client: ClientInfo { id: "test".into(), address: [127, 0, 0, 1].into() },
        protocol_type: "consumer".into(),
        protocols: protocols.iter().map(|name| Protocol { name: name.to_string(), metadata: Bytes::new() }).collect(),
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
    }
}

fn identity(member_id: &str, generation: i32) -> MemberIdentity<'_> {
    MemberIdentity { member_id, instance_id: None, generation }
}

fn join_new(
    group: &mut Group,
    id: &str,
    profile: MemberProfile,
    now: Instant,
) -> KafkaResult<PendingReply<JoinResult>> {
    group.add_pending_member(id.into(), now + SESSION);
    group.join(id, profile, now)
}

/// Returns a group with members `a` and `b` in generation 1, before the leader `a` has sent SyncGroup.
fn joined_pair() -> (Group, Instant) {
    let mut group = Group::default();
    let now = Instant::now();
    let pending = ["a", "b"].map(|id| join_new(&mut group, id, profile(&["range"]), now).unwrap());
    group.advance(now + INITIAL_REBALANCE_DELAY);
    let joined = pending.map(|mut pending| pending.try_recv().unwrap().unwrap());
    assert_eq!(
        joined.map(|reply| (reply.generation, reply.leader, reply.members.len())),
        [(1, "a".into(), 2), (1, "a".into(), 0)]
    );
    (group, now + INITIAL_REBALANCE_DELAY)
}

fn stable_pair() -> (Group, Instant) {
    let (mut group, now) = joined_pair();
    let mut follower = group.sync(identity("b", 1), BTreeMap::new(), now).unwrap();
    assert_eq!(group.check_commit(identity("b", 1), now), Err(RebalanceInProgress));
    group.sync(identity("a", 1), [("b".into(), "share".into())].into(), now).unwrap();
    assert_eq!(follower.try_recv().unwrap().unwrap(), "share");
    (group, now)
}

#[test]
fn a_member_without_heartbeats_is_removed_and_can_no_longer_commit() {
    let (mut group, now) = stable_pair();
    group.heartbeat(identity("b", 1), now + SESSION / 2).unwrap();
    let now = now + SESSION;
    group.advance(now);
    assert_eq!(group.heartbeat(identity("b", 1), now), Err(RebalanceInProgress));
    assert_eq!(["a", "b"].map(|id| group.check_commit(identity(id, 1), now)), [Err(UnknownMemberId), Ok(())]);
    let joined = group.join("b", profile(&["range"]), now).unwrap().try_recv().unwrap().unwrap();
    assert_eq!((joined.generation, &*joined.leader), (2, "b"));
    assert_eq!(group.check_commit(identity("b", 1), now), Err(IllegalGeneration));
    assert_eq!(group.check_commit(identity("", -1), now), Err(UnknownMemberId));
}

#[test]
fn a_member_that_never_rejoins_delays_a_rebalance_only_until_its_timeout() {
    let (mut group, now) = stable_pair();
    let mut pending = group.join("a", profile(&["range"]), now).unwrap();
    for second in 1..=REBALANCE.as_secs() {
        assert!(pending.try_recv().is_err());
        let now = now + Duration::from_secs(second);
        group.heartbeat(identity("b", 1), now).unwrap_err();
        group.advance(now);
    }
    assert_eq!(pending.try_recv().unwrap().unwrap().members.len(), 1);
}

#[test]
fn a_leader_that_never_syncs_is_replaced() {
    let (mut group, now) = joined_pair();
    let mut follower = group.sync(identity("b", 1), BTreeMap::new(), now).unwrap();
    group.advance(now + SESSION);
    assert_eq!(follower.try_recv().unwrap(), Err(RebalanceInProgress));
    assert_eq!(group.members.keys().collect::<Vec<_>>(), ["b"]);
}

#[test]
fn the_elected_protocol_is_supported_by_every_member() {
    let mut group = Group::default();
    let now = Instant::now();
    let mut pending = join_new(&mut group, "a", profile(&["sticky", "range"]), now).unwrap();
    let _other = join_new(&mut group, "b", profile(&["range"]), now).unwrap();
    assert_eq!(join_new(&mut group, "c", profile(&["sticky"]), now).unwrap_err(), InconsistentGroupProtocol);
    assert_eq!(group.join("d", profile(&["range"]), now).unwrap_err(), UnknownMemberId);
    group.advance(now + INITIAL_REBALANCE_DELAY);
    assert_eq!(pending.try_recv().unwrap().unwrap().protocol, "range");
}

#[test]
fn a_restarted_static_member_fences_its_earlier_member_id() {
    let mut group = Group::default();
    let now = Instant::now();
    let instance = || MemberProfile { instance_id: Some("one".into()), ..profile(&["range"]) };
    let mut old = join_new(&mut group, "old", instance(), now).unwrap();
    let _new = join_new(&mut group, "new", instance(), now).unwrap();
    assert_eq!(old.try_recv().unwrap().unwrap_err(), FencedInstanceId);
    assert_eq!(
        group.heartbeat(MemberIdentity { instance_id: Some("one"), ..identity("old", 0) }, now),
        Err(FencedInstanceId)
    );
    group.leave("", Some("one"), now).unwrap();
    assert!(group.is_empty());
}
