//! Hears what operators have changed, and tells `status` how the tables stand.

use coldlog_api::v1;
use coldlog_common::{runtime, runtime::within};
use coldlog_core::{
    cluster::{Report, StatusObject},
    metrics::Stage,
};
use tokio::time::{sleep, timeout};

use super::Mirror;

const SILENT_AFTER_INTERVALS: u32 = 6;
const LEAST_SILENCE_MS: i64 = 5000;

impl Mirror {
    /// Never ends.
    pub(super) async fn poll_control_commands(&self) {
        loop {
            sleep(self.core.control.settings().interval).await;
            let before = self.core.control.known();
            match self.core.control.refresh().await {
                Ok(changes) if changes.in_effect != before.in_effect => self.news.send_replace(()),
                Ok(_) => {}
                Err(error) => self.core.metrics.note_error(Stage::Control, None, &error),
            }
        }
    }

    /// Never ends. With credentials that cannot write to the archive, the mirror works and `status` does not show it.
    pub(super) async fn publish_reports(&self) {
        let mut has_complained = false;
        loop {
            let interval = self.core.control.settings().interval;
            let written = within(interval * SILENT_AFTER_INTERVALS, self.report().write(&self.core.archive)).await;
            if let Some(error) = written.as_ref().err().filter(|_| !has_complained) {
                tracing::warn!(%error, "cannot write its report, so `coldlog status` and `flush --mirror` do not see this mirror");
            }
            has_complained = written.is_err();
            let _either_way = timeout(interval, self.new_table.notified()).await;
        }
    }

    fn report(&self) -> Report {
        let control = &self.core.control;
        let now_ms = runtime::now_ms();
        let table_statuses = self.lakehouse.status.table_statuses();
        let changes = control.known();
        let tables = table_statuses.iter().map(|(table, table_status)| table_status.message(table)).collect();
        let is_done = |(id, topic): &(String, Option<String>)| {
            let is_meant =
                |own: &coldlog_format::kafka::Topic| topic.as_deref().is_none_or(|topic| topic == own.as_str());
            table_statuses
                .values()
                .all(|table_status| table_status.flushed.contains(id) || !table_status.topics.iter().any(is_meant))
        };
        // A round that began before a pause can still commit, so hearing of the pause is not enough.
        let is_obeyed = |id: &String, topic: Option<&str>| {
            let is_meant = |own: &coldlog_format::kafka::Topic| topic.is_none_or(|topic| topic == own.as_str());
            table_statuses
                .values()
                .all(|table_status| table_status.pauses.contains(id) || !table_status.topics.iter().any(is_meant))
        };
        let obeyed = changes.mirrors.all(now_ms).filter(|pause| is_obeyed(&pause.id, pause.topic.as_deref()));
        let name = self.options.name.clone();
        let version = env!("CARGO_PKG_VERSION").into();
        Report {
            status: v1::MirrorStatus { name, version, seen_ms: now_ms, tables, ..Default::default() },
            silent_after_ms: LEAST_SILENCE_MS
                .max((control.settings().interval * SILENT_AFTER_INTERVALS).as_millis() as i64),
            pauses: obeyed.map(|pause| pause.id.clone()).collect(),
            flushed: changes
                .open_mirror_flushes()
                .into_iter()
                .filter(|job| !table_statuses.is_empty() && is_done(job))
                .map(|(id, _)| id)
                .collect(),
        }
    }
}
