//! The status page's drawings, in SVG.

use coldlog_api::v1;
use coldlog_core::cluster::words;
use maud::{Markup, html};

/// In percent. A gap of one offset has to show.
const THINNEST: f64 = 0.4;
const MAX_GAPS: usize = 100;

pub fn offsets(partition: &v1::PartitionStatus) -> Markup {
    let v1::PartitionStatus { archived, local, gaps, .. } = partition;
    let ranges = || archived.iter().chain(local);
    let start = ranges().map(|range| range.start).min();
    let end = ranges().map(|range| range.end).max();
    let share = |offset: i64| match start.zip(end) {
        Some((start, end)) if start < end => 100.0 * (offset as f64 - start as f64) / (end as f64 - start as f64),
        _ => 0.0,
    };
    let stretch = |class: &str, label: &str, range: &v1::OffsetRange, y: u32, height: u32| {
        let width = (share(range.end) - share(range.start)).max(THINNEST);
        html! {
            @if range.start < range.end {
                rect class=(class) x=(format!("{:.2}%", share(range.start).min(100.0 - width))) width=(format!("{width:.2}%")) y=(y) height=(height) {
                    title { (label) ": " (range.start) " to " (range.end - 1) }
                }
            }
        }
    };
    html! {
        div.partition {
            span.number { (partition.partition) }
            svg role="img" aria-label=(partition.state) {
                @if let Some(local) = local {
                    (stretch("local", "only on brokers", local, 0, 10))
                    (stretch("kept", "still local", local, 12, 3))
                }
                @if let Some(archived) = archived { (stretch("archived", "archived", archived, 0, 10)) }
                @for gap in gaps.iter().take(MAX_GAPS) { (stretch("gap", "gap", gap, 0, 10)) }
            }
            span.number.quiet { @if let Some((start, end)) = start.zip(end) { (start) " – " (end) } }
            span class={ "word " (partition.state) } { (partition.state) }
        }
    }
}

pub fn throughput(steps: &[v1::Throughput], now_ms: i64) -> Markup {
    let rates = |step: &v1::Throughput| [step.upload_bytes_per_second, step.download_bytes_per_second];
    let peak = steps.iter().flat_map(rates).fold(1.0, f64::max);
    let line = |at: usize| {
        let level = |(number, step): (usize, &v1::Throughput)| {
            let y = 99.0 - 98.0 * rates(step)[at] / peak;
            format!("{number},{y:.1} {},{y:.1} ", number + 1)
        };
        steps.iter().enumerate().map(level).collect::<String>()
    };
    let latest = |at: usize| words::known(steps.last(), |step| format!("{}/s", words::bytes(rates(step)[at] as u64)));
    html! {
        figure #throughput {
            figcaption {
                "Throughput"
                span.legend { i.archived {} "upload " (latest(0)) i.download {} "download " (latest(1)) }
            }
            svg role="img" aria-label="Throughput over time" viewBox={ "0 0 " (steps.len().max(1)) " 100" } preserveAspectRatio="none" {
                polyline.download points=(line(1)) {}
                polyline.upload points=(line(0)) {}
            }
            @if let Some((first, last)) = steps.first().zip(steps.last()) {
                div.axis.quiet {
                    span { (words::ago(first.at_ms, now_ms)) }
                    span { "the top is " (words::bytes(peak as u64)) "/s" }
                    span { (words::ago(last.at_ms, now_ms)) }
                }
            }
        }
    }
}
