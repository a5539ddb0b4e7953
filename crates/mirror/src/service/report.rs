//! Polls for control commands, and publishes the tables' status for `coldlog status`.

use coldlog_api::v1;
use coldlog_common::{runtime, runtime::with_timeout};
use coldlog_core::{
    cluster::{MirrorReport, StatusObject},
    metrics::Stage,
};
use tokio::time::{sleep, timeout};

use super::Mirror;

/// The number of control intervals without a report after which `coldlog status` shows the mirror as silent.
const SILENT_AFTER_INTERVALS: u32 = 6;
const MIN_SILENCE_MS: i64 = 5000;

impl Mirror {
    /// Notifies the workers of new control commands. Never returns.
    pub(super) async fn poll_control_commands(&self) {
        loop {
            sleep(self.core.control.settings().interval).await;
            let before = self.core.control.cached_state();
            match self.core.control.refresh().await {
                Ok(commands) if commands.in_effect != before.in_effect => self.command_updates.send_replace(()),
                Ok(_) => {}
                Err(error) => self.core.metrics.record_error(Stage::Control, None, &error),
            }
        }
    }

    /// Writes the mirror's report to the archive periodically. When the mirror stops, it finishes any running write and
    /// then returns.
    ///
    /// If the credentials cannot write to the archive, the mirror still works, but `coldlog status` does not show it.
    pub(super) async fn publish_reports(&self) {
        let mut has_warned = false;
        while !self.stopping.is_cancelled() {
            let interval = self.core.control.settings().interval;
            let written =
                with_timeout(interval * SILENT_AFTER_INTERVALS, self.report().write(&self.core.archive)).await;
            if let Some(error) = written.as_ref().err().filter(|_| !has_warned) {
                tracing::warn!(%error, "cannot write the mirror's report, so `coldlog status` and `flush --mirror` do not see this mirror");
            }
            has_warned = written.is_err();
            self.stopping.run_until_cancelled(timeout(interval, self.new_table.notified())).await;
        }
    }

    fn report(&self) -> MirrorReport {
        let control = &self.core.control;
        let now_ms = runtime::now_ms();
        let table_statuses = self.lakehouse.status.table_statuses();
        let commands = control.cached_state();
        let tables = table_statuses.iter().map(|(table, table_status)| table_status.to_proto(table)).collect();
        let is_done = |(id, topic): &(String, Option<String>)| {
            let is_targeted = |mirrored: &coldlog_format::kafka::Topic| {
                topic.as_deref().is_none_or(|topic| topic == mirrored.as_str())
            };
            table_statuses
                .values()
                .all(|table_status| table_status.flushed.contains(id) || !table_status.topics.iter().any(is_targeted))
        };
        // A cycle that started before a pause can still commit, so each worker must confirm the pause.
        let is_applied = |id: &String, topic: Option<&str>| {
            let is_targeted =
                |mirrored: &coldlog_format::kafka::Topic| topic.is_none_or(|topic| topic == mirrored.as_str());
            table_statuses
                .values()
                .all(|table_status| table_status.pauses.contains(id) || !table_status.topics.iter().any(is_targeted))
        };
        let applied =
            commands.mirror_pauses.active(now_ms).filter(|pause| is_applied(&pause.id, pause.topic.as_deref()));
        let name = self.options.name.clone();
        let version = env!("CARGO_PKG_VERSION").into();
        MirrorReport {
            status: v1::MirrorStatus { name, version, seen_ms: now_ms, tables, ..Default::default() },
            silent_after_ms: MIN_SILENCE_MS
                .max((control.settings().interval * SILENT_AFTER_INTERVALS).as_millis() as i64),
            pauses: applied.map(|pause| pause.id.clone()).collect(),
            flushed: commands
                .open_mirror_flushes()
                .into_iter()
                .filter(|job| !table_statuses.is_empty() && is_done(job))
                .map(|(id, _)| id)
                .collect(),
        }
    }
}
