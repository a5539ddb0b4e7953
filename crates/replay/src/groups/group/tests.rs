use ResponseError::*;

use super::*;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);

fn profile(protocols: &[&str]) -> Profile {
    Profile {
        instance_id: None,
        client: ("test".into(), [127, 0, 0, 1].into()),
        protocol_type: "consumer".into(),
        protocols: protocols.iter().map(|name| (name.to_string(), Bytes::new())).collect(),
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
    }
}

fn claim(member_id: &str, generation: i32) -> Claim<'_> {
    Claim { member_id, instance_id: None, generation }
}

fn enter(group: &mut Group, id: &str, profile: Profile, now: Instant) -> Answer<Pending<Joined>> {
    group.invite(id.into(), now + SESSION);
    group.join(id, profile, now)
}

/// With `a` and `b` in generation 1, before the leader `a` has synced.
fn joined_pair() -> (Group, Instant) {
    let mut group = Group::default();
    let now = Instant::now();
    let pending = ["a", "b"].map(|id| enter(&mut group, id, profile(&["range"]), now).unwrap());
    group.advance(now + SETTLE);
    let joined = pending.map(|mut pending| pending.try_recv().unwrap().unwrap());
    assert_eq!(joined.map(|it| (it.generation, it.leader, it.members.len())), [(1, "a".into(), 2), (1, "a".into(), 0)]);
    (group, now + SETTLE)
}

fn stable_pair() -> (Group, Instant) {
    let (mut group, now) = joined_pair();
    let mut follower = group.sync(claim("b", 1), BTreeMap::new(), now).unwrap();
    assert_eq!(group.check_commit(claim("b", 1), now), Err(RebalanceInProgress));
    group.sync(claim("a", 1), [("b".into(), "share".into())].into(), now).unwrap();
    assert_eq!(follower.try_recv().unwrap().unwrap(), "share");
    (group, now)
}

#[test]
fn a_silent_member_is_dropped_and_can_no_longer_commit() {
    let (mut group, now) = stable_pair();
    group.heartbeat(claim("b", 1), now + SESSION / 2).unwrap();
    let now = now + SESSION;
    group.advance(now);
    assert_eq!(group.heartbeat(claim("b", 1), now), Err(RebalanceInProgress));
    assert_eq!(["a", "b"].map(|id| group.check_commit(claim(id, 1), now)), [Err(UnknownMemberId), Ok(())]);
    let joined = group.join("b", profile(&["range"]), now).unwrap().try_recv().unwrap().unwrap();
    assert_eq!((joined.generation, &*joined.leader), (2, "b"));
    assert_eq!(group.check_commit(claim("b", 1), now), Err(IllegalGeneration));
    assert_eq!(group.check_commit(claim("", -1), now), Err(UnknownMemberId));
}

#[test]
fn a_member_that_beats_but_never_joins_holds_a_rebalance_up_only_until_its_timeout() {
    let (mut group, now) = stable_pair();
    let mut pending = group.join("a", profile(&["range"]), now).unwrap();
    for second in 1..=REBALANCE.as_secs() {
        assert!(pending.try_recv().is_err());
        let now = now + Duration::from_secs(second);
        group.heartbeat(claim("b", 1), now).unwrap_err();
        group.advance(now);
    }
    assert_eq!(pending.try_recv().unwrap().unwrap().members.len(), 1);
}

#[test]
fn a_leader_that_never_syncs_is_replaced() {
    let (mut group, now) = joined_pair();
    let mut follower = group.sync(claim("b", 1), BTreeMap::new(), now).unwrap();
    group.advance(now + SESSION);
    assert_eq!(follower.try_recv().unwrap(), Err(RebalanceInProgress));
    assert_eq!(group.members.keys().collect::<Vec<_>>(), ["b"]);
}

#[test]
fn the_protocol_is_one_that_all_have() {
    let mut group = Group::default();
    let now = Instant::now();
    let mut pending = enter(&mut group, "a", profile(&["sticky", "range"]), now).unwrap();
    let _other = enter(&mut group, "b", profile(&["range"]), now).unwrap();
    assert_eq!(enter(&mut group, "c", profile(&["sticky"]), now).unwrap_err(), InconsistentGroupProtocol);
    assert_eq!(group.join("d", profile(&["range"]), now).unwrap_err(), UnknownMemberId);
    group.advance(now + SETTLE);
    assert_eq!(pending.try_recv().unwrap().unwrap().protocol, "range");
}

#[test]
fn a_restarted_instance_fences_its_old_self() {
    let mut group = Group::default();
    let now = Instant::now();
    let instance = || Profile { instance_id: Some("one".into()), ..profile(&["range"]) };
    let mut old = enter(&mut group, "old", instance(), now).unwrap();
    let _new = enter(&mut group, "new", instance(), now).unwrap();
    assert_eq!(old.try_recv().unwrap().unwrap_err(), FencedInstanceId);
    assert_eq!(group.heartbeat(Claim { instance_id: Some("one"), ..claim("old", 0) }, now), Err(FencedInstanceId));
    group.leave("", Some("one"), now).unwrap();
    assert!(group.is_over());
}
