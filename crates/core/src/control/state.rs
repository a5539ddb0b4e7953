//! The state that results from applying the control commands in order. The same commands always give the same state.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;
use coldlog_common::runtime;

use super::{Action, ControlCommand, Seek, Target, pruning};
use crate::policy::{Overrides, Pattern};

/// The overrides, pauses and flushes that operators have issued.
#[derive(Default)]
pub struct ControlState {
    /// The commands that this process has read, by id. A superseded command is dropped once it is pruned from the
    /// store.
    pub commands: BTreeMap<String, ControlCommand>,
    /// The ids of the commands that no later command has superseded. Pruning never changes this set.
    pub in_effect: BTreeSet<String>,
    pub(crate) topic_overrides: Overrides,
    pub(crate) sidecar_overrides: Overrides,
    /// The topics whose latest `Action::Quota` command says that they are paused.
    pub(crate) paused_by_quota: BTreeSet<String>,
    /// The pauses of uploads that operators have issued.
    pub upload_pauses: Pauses,
    /// The pauses of mirrors that operators have issued.
    pub mirror_pauses: Pauses,
}

/// A list of pauses, oldest first. It has at most one pause for each topic, and one pause of all topics.
#[derive(Default)]
pub struct Pauses(Vec<Pause>);

/// A pause that an operator has issued and not resumed.
#[derive(Clone, Debug)]
pub struct Pause {
    /// The id of the command that began the pause.
    pub id: String,
    /// The paused topic, or `None` for every topic.
    pub topic: Option<String>,
    /// The topics that were resumed individually from a pause of every topic.
    pub except: BTreeSet<String>,
    /// A code for scripts and alerts, such as `ADMINISTRATIVE`.
    pub reason: String,
    /// The operator's explanation.
    pub comment: String,
    /// The author of the command.
    pub by: String,
    /// The time of the command.
    pub since_ms: i64,
    /// The time at which the pause ends by itself, if it does.
    pub until_ms: Option<i64>,
}

impl ControlState {
    pub(super) fn from_commands(commands: BTreeMap<String, ControlCommand>) -> Self {
        let mut state = Self::default();
        commands.iter().for_each(|(id, command)| state.apply(id, command.clone()));
        let superseded = pruning::superseded(commands.iter().rev());
        let in_effect = commands.keys().filter(|id| !superseded.contains(*id)).cloned().collect();
        Self { commands, in_effect, ..state }
    }

    fn apply(&mut self, id: &str, ControlCommand { at_ms, by, comment, mirror, action }: ControlCommand) {
        let Pauses(pauses) = if mirror { &mut self.mirror_pauses } else { &mut self.upload_pauses };
        match action {
            Action::Set { target, r#match, settings } => {
                let Ok(pattern) = Pattern::new(&r#match) else { return };
                settings.iter().for_each(|(key, value)| self.overrides_mut(target).set(&pattern, key, value));
            }
            Action::Unset { target, r#match, keys } => {
                keys.iter().for_each(|key| self.overrides_mut(target).unset(&r#match, key));
            }
            Action::Pause { topic, reason, until_ms } => {
                pauses.retain(|pause| pause.topic != topic);
                let except = BTreeSet::new();
                pauses.push(Pause { id: id.into(), topic, except, reason, comment, by, since_ms: at_ms, until_ms });
            }
            Action::Resume { topic: None, .. } => pauses.clear(),
            Action::Resume { topic: Some(topic), .. } => {
                pauses.retain(|pause| pause.topic.as_ref() != Some(&topic));
                if let Some(global_pause) = pauses.iter_mut().find(|pause| pause.topic.is_none()) {
                    global_pause.except.insert(topic);
                }
            }
            Action::Quota { topic, paused: true } => _ = self.paused_by_quota.insert(topic),
            Action::Quota { topic, paused: false } => _ = self.paused_by_quota.remove(&topic),
            Action::Flush { .. } => {}
        }
    }

    /// Returns every command, oldest first.
    pub fn history(&self) -> Vec<v1::Change> {
        self.commands.iter().map(|(id, command)| command.to_proto(id)).collect()
    }

    /// Returns the overrides for topics or for sidecars.
    pub fn overrides(&self, target: Target) -> &Overrides {
        if target == Target::Topics { &self.topic_overrides } else { &self.sidecar_overrides }
    }

    fn overrides_mut(&mut self, target: Target) -> &mut Overrides {
        if target == Target::Topics { &mut self.topic_overrides } else { &mut self.sidecar_overrides }
    }

    /// Returns the id and the `--from` value of the latest `resume --from` command that covers a topic.
    pub fn last_seek(&self, topic_name: &str) -> Option<(&str, Seek)> {
        self.commands.iter().rev().find_map(|(id, command)| match &command.action {
            Action::Resume { topic, from } if topic.as_deref().is_none_or(|topic| topic == topic_name) => {
                Some((id.as_str(), (*from)?))
            }
            _ => None,
        })
    }

    /// Returns the flushes of uploads that have not expired, as a map from job id to topic. `None` means every topic.
    pub(crate) fn open_upload_flushes(&self) -> BTreeMap<String, Option<String>> {
        self.open_flushes(false)
    }

    /// Returns the flushes of mirrors that have not expired, as a map from job id to topic. `None` means every topic.
    pub fn open_mirror_flushes(&self) -> BTreeMap<String, Option<String>> {
        self.open_flushes(true)
    }

    fn open_flushes(&self, mirror: bool) -> BTreeMap<String, Option<String>> {
        let now_ms = runtime::now_ms();
        let as_open_flush = |(id, command): (&String, &ControlCommand)| match &command.action {
            Action::Flush { topic, .. } if command.mirror == mirror && !command.is_past_flush_lifetime(now_ms) => {
                Some((id.clone(), topic.clone()))
            }
            _ => None,
        };
        self.commands.iter().filter_map(as_open_flush).collect()
    }
}

impl Pauses {
    /// Returns the pauses that have not expired, oldest first.
    pub fn active(&self, now_ms: i64) -> impl DoubleEndedIterator<Item = &Pause> {
        self.0.iter().filter(move |pause| pause.until_ms.is_none_or(|until| now_ms < until))
    }

    /// Returns the newest active pause that covers a topic.
    pub fn for_topic(&self, topic: &str, now_ms: i64) -> Option<&Pause> {
        self.active(now_ms).rfind(|pause| match &pause.topic {
            Some(paused) => paused == topic,
            None => !pause.except.contains(topic),
        })
    }
}

impl Pause {
    /// Converts the pause for `status`. `processes` yields each process's name and the ids of the pauses it has
    /// applied.
    pub(crate) fn to_proto<'a>(&self, processes: impl Iterator<Item = (&'a String, &'a Vec<String>)>) -> v1::Pause {
        let Self { id, topic, except, reason, comment, by, since_ms, until_ms } = self.clone();
        let mut taken_up_by = Vec::new();
        let mut waiting_for = Vec::new();
        for (name, applied) in processes {
            let names = if applied.contains(&id) { &mut taken_up_by } else { &mut waiting_for };
            names.push(name.clone());
        }
        let except = except.into_iter().collect();
        v1::Pause { topic, except, reason, comment, by, since_ms, until_ms, taken_up_by, waiting_for }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause(topic: Option<&str>, until_ms: Option<i64>) -> Action {
        Action::Pause { topic: topic.map(Into::into), reason: "R".into(), until_ms }
    }

    fn resume(topic: Option<&str>) -> Action {
        Action::Resume { topic: topic.map(Into::into), from: None }
    }

    /// Returns which of the topics `a` and `b` are paused at time 100.
    fn paused(actions: &[Action]) -> String {
        let command =
            |(at, action): (usize, &Action)| (at.to_string(), ControlCommand::new("me", "", action.clone()).unwrap());
        let state = ControlState::from_commands(actions.iter().enumerate().map(command).collect());
        ["a", "b"].into_iter().filter(|topic| state.upload_pauses.for_topic(topic, 100).is_some()).collect()
    }

    #[test]
    fn the_latest_command_for_a_topic_wins() {
        let all = || pause(None, None);
        let a = || pause(Some("a"), None);
        assert_eq!(paused(&[a()]), "a");
        assert_eq!(paused(&[a(), all(), resume(Some("a"))]), "b");
        assert_eq!(paused(&[all(), resume(Some("a")), all()]), "ab");
        assert_eq!(paused(&[all(), resume(Some("a")), a()]), "ab");
        assert_eq!(paused(&[a(), all(), resume(None)]), "");
    }

    #[test]
    fn an_expired_pause_does_not_end_other_pauses() {
        assert_eq!(paused(&[pause(Some("a"), None), pause(None, Some(101))]), "ab");
        assert_eq!(paused(&[pause(Some("a"), None), pause(None, Some(100))]), "a");
    }
}
