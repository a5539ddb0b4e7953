//! What the records add up to. Every process that has the same records gets the same.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;

use super::{Action, Record, Seek, Target, history};
use crate::policy::{Overrides, Pattern};

#[derive(Default)]
pub struct State {
    /// By id.
    pub records: BTreeMap<String, Record>,
    /// The ids of the records that no later one has superseded. Pruning never changes this set.
    pub in_effect: BTreeSet<String>,
    pub topics: Overrides,
    pub sidecars: Overrides,
    /// What the history last said.
    pub paused_by_quota: BTreeSet<String>,
    pub uploads: Pauses,
    pub mirrors: Pauses,
}

#[derive(Default)]
pub struct Pauses(Vec<Pause>);

#[derive(Clone, Debug)]
pub struct Pause {
    pub id: String,
    pub topic: Option<String>,
    /// Topics that were resumed from a pause of all.
    pub except: BTreeSet<String>,
    pub reason: String,
    pub comment: String,
    pub by: String,
    pub since_ms: i64,
    pub until_ms: Option<i64>,
}

impl State {
    pub fn of(records: BTreeMap<String, Record>) -> Self {
        let mut state = Self::default();
        records.iter().for_each(|(id, record)| state.apply(id, record.clone()));
        let superseded = history::superseded(records.iter().rev());
        let in_effect = records.keys().filter(|id| !superseded.contains(*id)).cloned().collect();
        Self { records, in_effect, ..state }
    }

    /// Whether a sidecar that reports these has taken up every change. An earlier release reports only the count.
    pub fn is_taken_up_by(&self, count: usize, in_effect: Option<&BTreeSet<String>>) -> bool {
        in_effect.map_or(count >= self.records.len(), |ids| self.in_effect.is_subset(ids))
    }

    /// Whether a sidecar that reports these still acts on a change that has been deleted from the store.
    pub fn lacks_a_change_of(&self, count: usize, in_effect: Option<&BTreeSet<String>>) -> bool {
        in_effect.map_or(count > self.records.len(), |ids| ids.iter().any(|id| !self.records.contains_key(id)))
    }

    fn apply(&mut self, id: &str, Record { at_ms, by, comment, mirror, action }: Record) {
        let Pauses(pauses) = if mirror { &mut self.mirrors } else { &mut self.uploads };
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
                if let Some(of_all) = pauses.iter_mut().find(|pause| pause.topic.is_none()) {
                    of_all.except.insert(topic);
                }
            }
            Action::Quota { topic, paused: true } => _ = self.paused_by_quota.insert(topic),
            Action::Quota { topic, paused: false } => _ = self.paused_by_quota.remove(&topic),
            Action::Flush { .. } => {}
        }
    }

    pub fn overrides(&self, target: Target) -> &Overrides {
        if target == Target::Topics { &self.topics } else { &self.sidecars }
    }

    fn overrides_mut(&mut self, target: Target) -> &mut Overrides {
        if target == Target::Topics { &mut self.topics } else { &mut self.sidecars }
    }

    /// The last resume of this topic's mirrors that said where from, with its id.
    pub fn seek_of(&self, name: &str) -> Option<(&str, Seek)> {
        self.records.iter().rev().find_map(|(id, record)| match &record.action {
            Action::Resume { topic, from } if topic.as_deref().is_none_or(|topic| topic == name) => {
                Some((id.as_str(), (*from)?))
            }
            _ => None,
        })
    }
}

impl Pauses {
    pub fn all(&self, now_ms: i64) -> impl DoubleEndedIterator<Item = &Pause> {
        self.0.iter().filter(move |pause| pause.until_ms.is_none_or(|until| now_ms < until))
    }

    pub fn of(&self, topic: &str, now_ms: i64) -> Option<&Pause> {
        self.all(now_ms).rfind(|pause| match &pause.topic {
            Some(paused) => paused == topic,
            None => !pause.except.contains(topic),
        })
    }
}

impl Pause {
    /// `processes` has each one's name, and the ids of the pauses that it has taken up.
    pub fn message<'a>(&self, processes: impl Iterator<Item = (&'a String, &'a Vec<String>)>) -> v1::Pause {
        let (have, have_not): (Vec<_>, Vec<_>) = processes.partition(|(_, pauses)| pauses.contains(&self.id));
        let [taken_up_by, waiting_for] =
            [have, have_not].map(|some| some.into_iter().map(|(name, _)| name.clone()).collect());
        let Self { topic, except, reason, comment, by, since_ms, until_ms, .. } = self.clone();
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

    /// Which of the topics a and b are paused at time 100.
    fn paused(actions: &[Action]) -> String {
        let record = |(at, action): (usize, &Action)| (at.to_string(), Record::new("me", "", action.clone()).unwrap());
        let state = State::of(actions.iter().enumerate().map(record).collect());
        ["a", "b"].into_iter().filter(|topic| state.uploads.of(topic, 100).is_some()).collect()
    }

    #[test]
    fn the_last_word_on_a_topic_stands() {
        let all = || pause(None, None);
        let a = || pause(Some("a"), None);
        assert_eq!(paused(&[a()]), "a");
        assert_eq!(paused(&[a(), all(), resume(Some("a"))]), "b");
        assert_eq!(paused(&[all(), resume(Some("a")), all()]), "ab");
        assert_eq!(paused(&[all(), resume(Some("a")), a()]), "ab");
        assert_eq!(paused(&[a(), all(), resume(None)]), "");
    }

    #[test]
    fn a_pause_that_runs_out_leaves_the_others() {
        assert_eq!(paused(&[pause(Some("a"), None), pause(None, Some(101))]), "ab");
        assert_eq!(paused(&[pause(Some("a"), None), pause(None, Some(100))]), "a");
    }
}
