//! Draws the charts of the status page as SVG.

use coldlog_api::v1;
use maud::{Markup, html};

use crate::format;

/// The minimum width of a bar, so that a gap of one offset is still visible.
const MIN_BAR_WIDTH_PERCENT: f64 = 0.4;
/// The maximum number of gaps that are drawn for one partition.
const MAX_GAPS: usize = 100;

/// Selects one direction of a throughput sample.
type Rate = fn(&v1::Throughput) -> f64;

/// Draws a bar that shows which of a partition's offsets are archived, only on the brokers, or missing.
pub fn offsets(partition: &v1::PartitionStatus) -> Markup {
    let v1::PartitionStatus { archived, local, gaps, .. } = partition;
    let ranges = || archived.iter().chain(local).filter(|range| range.start < range.end);
    let start = ranges().map(|range| range.start).min();
    let end = ranges().map(|range| range.end).max();
    let percent = |offset: i64| match start.zip(end) {
        Some((start, end)) if start < end => 100.0 * (offset as f64 - start as f64) / (end as f64 - start as f64),
        _ => 0.0,
    };
    let bar = |class: &str, label: &str, range: &v1::OffsetRange, y: u32, height: u32| {
        let width = (percent(range.end) - percent(range.start)).max(MIN_BAR_WIDTH_PERCENT);
        html! {
            @if range.start < range.end {
                rect class=(class) x=(format!("{:.2}%", percent(range.start).min(100.0 - width))) width=(format!("{width:.2}%")) y=(y) height=(height) {
                    title { (label) ": " (range.start) " to " (range.end - 1) }
                }
            }
        }
    };
    html! {
        div.partition {
            span.number { (partition.partition) }
            span class={ "word " (partition.state) } { (partition.state) }
            svg role="img" aria-label=(partition.state) {
                @if let Some(local) = local {
                    (bar("local", "only on brokers", local, 0, 10))
                    (bar("kept", "still local", local, 12, 3))
                }
                @if let Some(archived) = archived { (bar("archived", "archived", archived, 0, 10)) }
                @for gap in gaps.iter().take(MAX_GAPS) { (bar("gap", "gap", gap, 0, 10)) }
            }
            span.number.quiet { @if let Some((start, end)) = start.zip(end).filter(|(start, end)| start < end) { "offsets " (start) " to " (end - 1) } }
        }
    }
}

/// Draws the upload and download rates over time.
pub fn throughput(steps: &[v1::Throughput], now_ms: i64) -> Markup {
    let upload: Rate = |step| step.upload_bytes_per_second;
    let download: Rate = |step| step.download_bytes_per_second;
    let peak = steps.iter().flat_map(|step| [upload(step), download(step)]).fold(1.0, f64::max);
    let line = |rate: Rate| {
        let points = |(number, step): (usize, &v1::Throughput)| {
            let y = 99.0 - 98.0 * rate(step) / peak;
            format!("{number},{y:.1} {},{y:.1} ", number + 1)
        };
        steps.iter().enumerate().map(points).collect::<String>()
    };
    let latest =
        |rate: Rate| format::or_unknown(steps.last(), |step| format!("{}/s", format::bytes(rate(step) as u64)));
    html! {
        figure #throughput {
            figcaption {
                "Throughput"
                span.legend { i.archived {} "upload " (latest(upload)) i.download {} "download " (latest(download)) }
            }
            svg role="img" aria-label="Throughput over time" viewBox={ "0 0 " (steps.len().max(1)) " 100" } preserveAspectRatio="none" {
                polyline.download points=(line(download)) {}
                polyline.upload points=(line(upload)) {}
            }
            @if let Some((first, last)) = steps.first().zip(steps.last()) {
                div.axis.quiet {
                    span { (format::age(first.at_ms, now_ms)) }
                    span { "peak " (format::bytes(peak as u64)) "/s" }
                    span { (format::age(last.at_ms, now_ms)) }
                }
            }
        }
    }
}
