//! Tests that pruning never changes the state, whatever else happens at the same time.

use std::{collections::BTreeMap, fs, sync::Arc};

use coldlog_store::{Location, StoreSettings};
use futures::future::ready;
use proptest::{collection::vec, prelude::*, sample::select};
use tempfile::TempDir;

use super::*;
use crate::{
    cluster::all_sidecars_support_pruning,
    config::Config,
    control::{ControlState, Seek},
    node::Node,
};

fn any_command() -> impl Strategy<Value = ControlCommand> {
    let topic = || select(vec![None, Some("a".to_owned()), Some("b".to_owned())]);
    let keys = proptest::sample::subsequence(vec!["upload_rate".to_owned(), "download_rate".to_owned()], 1..=2);
    let setting = (any::<bool>(), select(vec!["a", "*"]), keys, 0..3).prop_map(|(sidecars, pattern, keys, rate)| {
        let target = Target::from_sidecars_flag(sidecars);
        if rate == 0 {
            return Action::Unset { target, r#match: pattern.into(), keys };
        }
        let settings = keys.into_iter().map(|key| (key, format!("{rate}MB/s"))).collect();
        Action::Set { target, r#match: pattern.into(), settings }
    });
    let action = prop_oneof![
        setting,
        (topic(), select(vec![None, Some(1)])).prop_map(|(topic, until_ms)| Action::Pause {
            topic,
            reason: "R".into(),
            until_ms
        }),
        (topic(), select(vec![None, Some(Seek::Earliest), Some(Seek::Latest)]))
            .prop_map(|(topic, from)| Action::Resume { topic, from }),
        (select(vec!["a", "b"]), any::<bool>())
            .prop_map(|(topic, paused)| Action::Quota { topic: topic.into(), paused }),
    ];
    (action, any::<bool>()).prop_map(|(action, mirror)| ControlCommand { mirror, ..command(0, action) })
}

fn command(at_ms: i64, action: Action) -> ControlCommand {
    ControlCommand { at_ms, ..ControlCommand::new("me", "", action).unwrap() }
}

fn id(number: usize) -> String {
    format!("{number:010}-00000000")
}

/// Returns every part of the state that a process acts on, as text to compare.
fn effects(state: &ControlState) -> String {
    let overrides = [&state.topic_overrides, &state.sidecar_overrides]
        .map(|overrides| overrides.iter().map(|set| (set.pattern.as_str(), &set.key, &set.value)).collect::<Vec<_>>());
    let pauses = [&state.upload_pauses, &state.mirror_pauses].map(|pauses| pauses.active(0).collect::<Vec<_>>());
    let seeks = ["a", "b", "c"].map(|topic| state.last_seek(topic));
    format!("{overrides:?} {pauses:?} {seeks:?} {:?} {:?}", state.paused_by_quota, state.in_effect)
}

proptest! {
    #[test]
    fn removing_superseded_commands_keeps_the_state_even_if_others_arrive_late(
        commands in vec((any_command(), prop::bool::weighted(0.2), prop::bool::weighted(0.8)), 0..40),
    ) {
        let all: BTreeMap<_, _> = commands.iter().enumerate().map(|(at, (command, ..))| (id(at), command.clone())).collect();
        let visible = all.iter().zip(&commands).filter(|(_, (_, is_late, _))| !is_late).map(|(command, _)| command);
        let prunable = superseded(visible.rev());
        let kept = all.clone().into_iter().zip(&commands);
        let kept = kept.filter(|((id, _), (.., is_deleted))| !(*is_deleted && prunable.contains(id)));
        let kept = ControlState::from_commands(kept.map(|(command, _)| command).collect());
        prop_assert_eq!(effects(&kept), effects(&ControlState::from_commands(all)));
    }
}

struct TestArchive(TempDir);

impl TestArchive {
    /// Stores one old override, and then alternating pauses and resumes: 200 old ones and `recent` new ones.
    async fn with_history(recent: usize) -> Self {
        let archive = Self(TempDir::new().unwrap());
        archive.open_node().await.archive.stores.create_archive().await.unwrap();
        fs::create_dir_all(archive.0.path().join(CONTROL_COMMANDS)).unwrap();
        let settings = [("quota".into(), "1GB".into())].into();
        archive.write(0, &command(0, Action::Set { target: Target::Topics, r#match: "a".into(), settings }));
        for number in 1..=200 + recent {
            let action = match number % 2 {
                1 => Action::Pause { topic: None, reason: "R".into(), until_ms: None },
                _ => Action::Resume { topic: None, from: None },
            };
            archive.write(number, &command(if number > 200 { runtime::now_ms() } else { 0 }, action));
        }
        archive
    }

    fn write(&self, number: usize, command: &ControlCommand) {
        fs::write(self.0.path().join(CONTROL_COMMANDS).join(id(number)), serde_json::to_vec(command).unwrap()).unwrap();
    }

    async fn open_node(&self) -> Node {
        let config = Config::with_store(StoreSettings::at(Location::Directory(self.0.path().into())));
        Node::open(&config, None).await.unwrap()
    }

    async fn state(&self) -> Arc<ControlState> {
        self.open_node().await.control.refresh().await.unwrap()
    }
}

#[tokio::test]
async fn pruning_keeps_the_effective_the_newest_and_the_recent_commands() {
    for (recent, last_old) in [(0, 100), (150, 200)] {
        let archive = TestArchive::with_history(recent).await;
        let control = archive.open_node().await.control;
        let before = control.refresh().await.unwrap();
        assert_eq!(control.prune(ready(Ok(true))).await.unwrap(), last_old - 1);
        assert_eq!(control.prune(ready(Ok(true))).await.unwrap(), 0);

        let after = archive.state().await;
        let expected: Vec<_> = [0].into_iter().chain(last_old..=200 + recent).map(id).collect();
        assert!(after.commands.keys().eq(&expected));
        assert_eq!(effects(&after), effects(&before));
        // An earlier release's `status` compares these counts, so a running process has to forget what is pruned.
        assert_eq!(control.cached_state().commands.len(), after.commands.len());
    }
}

#[tokio::test]
async fn processes_prune_read_and_append_at_the_same_time() {
    let archive = TestArchive::with_history(150).await;
    let prune = async || archive.open_node().await.control.prune(ready(Ok(true))).await.unwrap();
    let read = async {
        for _ in 0..5 {
            let state = archive.state().await;
            assert_eq!((state.topic_overrides.iter().count(), state.upload_pauses.active(0).count()), (1, 0));
        }
    };
    let append = async {
        let quota = command(runtime::now_ms(), Action::Quota { topic: "a".into(), paused: true });
        archive.open_node().await.control.append(quota).await.unwrap()
    };
    let (_, _, (), command) = tokio::join!(prune(), prune(), read, append);
    assert!(command.id.starts_with("0000000351-"), "{}", command.id);
    assert_eq!(archive.state().await.commands.len(), 153);
}

#[tokio::test]
async fn a_command_that_was_deleted_by_hand_is_remembered_and_supersedes_nothing() {
    let archive = TestArchive::with_history(150).await;
    archive.write(
        1,
        &command(0, Action::Unset { target: Target::Topics, r#match: "a".into(), keys: vec!["quota".into()] }),
    );
    let control = archive.open_node().await.control;
    control.refresh().await.unwrap();
    fs::remove_file(archive.0.path().join(CONTROL_COMMANDS).join(id(1))).unwrap();

    control.prune(ready(Ok(true))).await.unwrap();
    assert_eq!(control.refresh().await.unwrap().topic_overrides.iter().count(), 0);
    assert_eq!(archive.state().await.topic_overrides.iter().count(), 1);
}

#[tokio::test]
async fn nothing_is_pruned_while_a_sidecar_of_an_earlier_release_runs() {
    let archive = TestArchive::with_history(0).await;
    let node = archive.open_node().await;
    let write_heartbeat = async |json: &str| {
        let bytes = zstd::encode_all(json.as_bytes(), 1).unwrap();
        node.archive.stores.default_store().put("control/sidecars/kafka-1.json.zst", bytes.into()).await.unwrap();
    };
    write_heartbeat(r#"{"name":"kafka-1","changes":201}"#).await;
    assert_eq!(node.control.prune(all_sidecars_support_pruning(&node.archive)).await.unwrap(), 0);

    write_heartbeat(r#"{"name":"kafka-1","changes":201,"changes_in_effect":[]}"#).await;
    assert_eq!(node.control.prune(all_sidecars_support_pruning(&node.archive)).await.unwrap(), 99);
}
