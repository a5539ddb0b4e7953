//! The status of each sidecar, store and pause.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;

use super::{
    Gathered,
    archived::total,
    figures::{figures, total_lag},
};
use crate::{
    cluster::{
        heartbeat::{Heartbeat, StoreReport},
        words,
    },
    control::QUOTA_EXCEEDED,
};

impl Gathered<'_> {
    pub(super) fn sidecars(&self, problems: &mut Vec<String>) -> Vec<v1::SidecarStatus> {
        self.beats.iter().map(|beat| self.sidecar(beat, problems)).collect()
    }

    fn sidecar(&self, beat: &Heartbeat, problems: &mut Vec<String>) -> v1::SidecarStatus {
        let state = beat.state(self.now_ms);
        let is_live = beat.is_live(self.now_ms);
        let differs_in = if is_live { self.differences(beat) } else { Vec::new() };
        let mut complain = |text: String| problems.push(format!("sidecar {} {text}", beat.name));
        if is_live {
            beat.config_error.iter().for_each(|error| complain(format!("refuses its configuration: {error}")));
            beat.write_refusal.iter().for_each(|error| complain(format!("cannot upload or delete: {error}")));
            beat.log_dir_error.iter().for_each(|error| complain(format!("cannot read a log dir: {error}")));
            if beat.has_namesake {
                complain("is the name of two sidecars, which hide each other; give each its own --name".into());
            }
            for set in self.changes.iter().flat_map(|changes| changes.topics.iter()) {
                if set.store().is_some_and(|name| !beat.stores.contains_key(name))
                    || set.key_name().is_some_and(|name| !beat.keys.contains_key(name))
                {
                    complain(format!(
                        "lacks `{}`, the {} that is set for {:?}",
                        set.value,
                        set.key,
                        set.pattern.as_str()
                    ));
                }
            }
        } else {
            let seen = words::ago(beat.at_ms, self.now_ms);
            complain(format!("is {state}, last seen {seen}; if it is retired, run `coldlog forget {}`", beat.name));
        }
        if !differs_in.is_empty() {
            complain(format!("differs from the others in its {}", differs_in.join(", ")));
        }
        let partitions = beat.partitions.as_ref().filter(|_| is_live && beat.log_dir_error.is_none());
        let archived =
            partitions.and_then(|all| total(all.iter().map(|found| self.archived.brief(&found.name)), |_| true));
        let is_enabled = |topic| beat.topics.get(topic).is_none_or(|topic| topic.is_enabled);
        let lags =
            partitions.map(|all| all.iter().filter(|found| is_enabled(&found.name.topic)).map(|found| found.lag));
        let figures = figures(archived, lags.and_then(total_lag), [&beat.tally].into_iter());
        v1::SidecarStatus {
            name: beat.name.clone(),
            state: state.into(),
            version: beat.setup.get("version").cloned().unwrap_or_default(),
            seen_ms: beat.at_ms,
            up_to_date: self
                .changes
                .as_ref()
                .is_none_or(|changes| changes.is_taken_up_by(beat.changes, beat.changes_in_effect.as_ref())),
            differs_in,
            figures: Some(v1::Figures { last_upload_ms: beat.tally.last_upload_ms, ..figures }),
            running_uploads: is_live.then_some(beat.running_uploads),
            upload_rate: beat.upload_rate,
            download_rate: beat.download_rate,
            disks: if is_live { beat.disks.clone() } else { Vec::new() },
        }
    }

    /// Where there is no majority, all differ.
    fn differences(&self, beat: &Heartbeat) -> Vec<String> {
        // Another release may digest the same file differently.
        let is_compared = |other: &Heartbeat, part: &str| {
            part == "version" || other.setup.get("version") == beat.setup.get("version")
        };
        let is_odd = |(part, own): &(&String, &String)| {
            let compared = self.live().filter(|other| is_compared(other, part));
            2 * compared.clone().filter(|other| other.setup.get(*part) == Some(own)).count() <= compared.count()
        };
        let mut parts: Vec<String> = beat.setup.iter().filter(is_odd).map(|(part, _)| part.clone()).collect();
        // It remembers a record that has since been deleted.
        if self
            .changes
            .as_ref()
            .is_some_and(|changes| changes.lacks_a_change_of(beat.changes, beat.changes_in_effect.as_ref()))
        {
            parts.push("history".into());
        }
        parts
    }

    pub(super) fn stores(&self, topics: &[v1::TopicStatus], problems: &mut Vec<String>) -> Vec<v1::StoreStatus> {
        let mut stores = BTreeMap::<String, StoreReport>::new();
        for site in self.node.archive.setup().sites() {
            let url = site.store.to_string();
            let id = site.known_id().map(|id| id.0);
            stores.insert(site.name.clone(), StoreReport { url, id, ..StoreReport::default() });
        }
        for (beat, (name, report)) in self.live().flat_map(|beat| beat.stores.iter().map(move |store| (beat, store))) {
            problems.extend(
                report
                    .error
                    .iter()
                    .map(|error| format!("sidecar {} cannot use store `{name}`: {}", beat.name, error.message)),
            );
            let store = stores.entry(name.clone()).or_insert_with(|| report.clone());
            store.id = store.id.or(report.id);
            store.is_up = store.is_up.into_iter().chain(report.is_up).min();
            store.error = store.error.take().or(report.error.clone());
        }
        let sees_all = !self.lacks_beats
            && !self.beats.is_empty()
            && self
                .beats
                .iter()
                .all(|beat| beat.is_live(self.now_ms) && beat.partitions.is_some() && beat.log_dir_error.is_none());
        let local: BTreeSet<&String> =
            self.live().flat_map(|beat| beat.partitions.iter().flatten()).map(|found| &found.name.topic).collect();
        let describe = |(name, store): (String, StoreReport)| {
            let reports = || {
                self.live().flat_map(|beat| &beat.topics).filter(|(_, topic)| topic.is_enabled && topic.store == name)
            };
            let own: BTreeSet<&String> =
                reports().map(|(topic, _)| topic).filter(|topic| local.contains(topic)).collect();
            let lags =
                topics.iter().filter(|topic| own.contains(&topic.topic)).map(|topic| topic.figures.as_ref()?.lag);
            let archived = store.id.and_then(|id| self.archived.total(|of_entry| of_entry == id));
            let mut figures =
                figures(archived, total_lag(lags).filter(|_| sees_all), reports().map(|(_, topic)| &topic.tally));
            figures.last_error = store.error.or(figures.last_error);
            v1::StoreStatus { name, url: store.url, up: store.is_up, figures: Some(figures) }
        };
        stores.into_iter().map(describe).collect()
    }

    pub(super) fn pauses(&self) -> Vec<v1::Pause> {
        let changes = self.changes.clone().unwrap_or_else(|| self.node.control.known());
        let running = || self.beats.iter().filter(|beat| !beat.has_stopped).map(|beat| (&beat.name, &beat.pauses));
        let mut pauses: Vec<_> = changes.uploads.all(self.now_ms).map(|pause| pause.message(running())).collect();
        let mut by_quota = BTreeMap::new();
        for (beat, (name, topic)) in self.live().flat_map(|beat| beat.topics.iter().map(move |topic| (beat, topic))) {
            let Some(since_ms) = topic.paused_by_quota_since_ms else { continue };
            let reason = QUOTA_EXCEEDED.into();
            let by = "its quota".into();
            let new = v1::Pause { topic: Some(name.clone()), reason, by, since_ms, ..Default::default() };
            let pause = by_quota.entry(name).or_insert(new);
            pause.since_ms = pause.since_ms.min(since_ms);
            pause.taken_up_by.push(beat.name.clone());
        }
        for (name, mut pause) in by_quota {
            let others = self
                .live()
                .filter(|beat| beat.topics.get(name).is_some_and(|topic| topic.paused_by_quota_since_ms.is_none()));
            pause.waiting_for = others.map(|beat| beat.name.clone()).collect();
            pauses.push(pause);
        }
        pauses
    }
}
