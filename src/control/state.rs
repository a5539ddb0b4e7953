//! What the records add up to. Every process that has the same records gets the same.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Record, Target};
use crate::policy::{Overrides, Pattern};

#[derive(Default)]
pub struct State {
    /// By id.
    pub records: BTreeMap<String, Record>,
    pub topics: Overrides,
    pub sidecars: Overrides,
    /// What the history last said.
    pub paused_by_quota: BTreeSet<String>,
    pauses: Vec<Pause>,
}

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
        Self { records, ..state }
    }

    fn apply(&mut self, id: &str, Record { at_ms, by, comment, action }: Record) {
        match action {
            Action::Set { target, r#match, settings } => {
                let Ok(pattern) = Pattern::new(&r#match) else { return };
                settings.iter().for_each(|(key, value)| self.overrides_mut(target).set(&pattern, key, value));
            }
            Action::Unset { target, r#match, keys } => {
                keys.iter().for_each(|key| self.overrides_mut(target).unset(&r#match, key));
            }
            Action::Pause { topic, reason, until_ms } => {
                self.pauses.retain(|pause| pause.topic != topic);
                let except = BTreeSet::new();
                self.pauses.push(Pause {
                    id: id.into(),
                    topic,
                    except,
                    reason,
                    comment,
                    by,
                    since_ms: at_ms,
                    until_ms,
                });
            }
            Action::Resume { topic: None } => self.pauses.clear(),
            Action::Resume { topic: Some(topic) } => {
                self.pauses.retain(|pause| pause.topic.as_ref() != Some(&topic));
                if let Some(of_all) = self.pauses.iter_mut().find(|pause| pause.topic.is_none()) {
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

    pub fn pauses(&self, now_ms: i64) -> impl DoubleEndedIterator<Item = &Pause> {
        self.pauses.iter().filter(move |pause| pause.until_ms.is_none_or(|until| now_ms < until))
    }

    pub fn pause_of(&self, topic: &str, now_ms: i64) -> Option<&Pause> {
        self.pauses(now_ms).rfind(|pause| match &pause.topic {
            Some(paused) => paused == topic,
            None => !pause.except.contains(topic),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause(topic: Option<&str>, until_ms: Option<i64>) -> Action {
        Action::Pause { topic: topic.map(Into::into), reason: "R".into(), until_ms }
    }

    fn resume(topic: Option<&str>) -> Action {
        Action::Resume { topic: topic.map(Into::into) }
    }

    /// Which of the topics a and b are paused at time 100.
    fn paused(actions: &[Action]) -> String {
        let record = |(at, action): (usize, &Action)| (at.to_string(), Record::new("me", "", action.clone()).unwrap());
        let state = State::of(actions.iter().enumerate().map(record).collect());
        ["a", "b"].into_iter().filter(|topic| state.pause_of(topic, 100).is_some()).collect()
    }

    #[test]
    fn the_last_word_on_a_topic_stands() {
        let (all, a) = (|| pause(None, None), || pause(Some("a"), None));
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
