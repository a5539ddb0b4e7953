//! The status page. It has no script, and the template escapes everything that it is given.

use coldlog_api::v1;
use coldlog_core::cluster::{status::figures::total_lag, words};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts;

const MAX_BARS: usize = 5000;
/// With more, topics that are well start folded.
const UNFOLDED_BARS: usize = 64;

pub fn page(cluster: &v1::Cluster, sidecar: &str) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="60";
                link rel="icon" href="data:,";
                title { "coldlog: " (verdict(cluster).1) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "coldlog" }
                    span #verdict class={ "state " (verdict(cluster).0) } { (verdict(cluster).1) }
                    span.quiet { "as " (sidecar) " saw it at " (words::time(cluster.at_ms)) }
                }
                @for problem in &cluster.problems { p.notice.problem { (problem) } }
                @for pause in words::pauses(cluster) { p.notice.pause { (pause) } }
                (overview(cluster))
                (topics(cluster))
                (sidecars(cluster))
                (stores(cluster))
                @if !cluster.mirrors.is_empty() { (mirrors(cluster)) }
            }
        }
    }
}

fn partitions(cluster: &v1::Cluster) -> impl Iterator<Item = &v1::PartitionStatus> {
    cluster.topics.iter().flat_map(|topic| &topic.partitions)
}

fn verdict(cluster: &v1::Cluster) -> (&'static str, String) {
    let count = |state: &str| partitions(cluster).filter(|partition| partition.state == state).count();
    let of = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    match (cluster.problems.len(), count("unknown"), count("behind"), count("ok")) {
        (problems @ 1.., ..) => ("failing", of(problems, "problem")),
        (_, _, behind @ 1.., _) => ("behind", format!("{} behind", of(behind, "partition"))),
        (_, unknown @ 1.., ..) => ("unknown", format!("lag unknown for {}", of(unknown, "partition"))),
        (.., 0) => ("unknown", "nothing to archive yet".into()),
        _ => ("ok", "every closed segment is archived".into()),
    }
}

fn overview(cluster: &v1::Cluster) -> Markup {
    let of_stores = || cluster.stores.iter().map(|store| store.figures.clone().unwrap_or_default());
    let archived: Option<u64> = of_stores().map(|figures| figures.archived_bytes).sum();
    let lag = total_lag(of_stores().map(|figures| figures.lag));
    let money = |cost| words::known(cost, |cost: f64| format!("${cost:.2}"));
    html! {
        section.overview {
            dl {
                div { dt { "Archived" } dd { (words::known(archived, words::bytes)) } }
                div { dt { "Lag" } dd { (words::known(lag, |lag| words::bytes(lag.bytes))) } }
                div { dt { "Storage a month, estimated" } dd #storage-cost { (money(cluster.monthly_storage_cost)) } }
                div { dt { "Requests a month, estimated" } dd #request-cost { (money(cluster.monthly_request_cost)) } }
            }
            (charts::throughput(&cluster.throughput, cluster.at_ms))
        }
    }
}

fn topics(cluster: &v1::Cluster) -> Markup {
    let is_well = |topic: &v1::TopicStatus| ["ok", "off"].contains(&topic.state.as_str());
    let mut topics: Vec<&v1::TopicStatus> = cluster.topics.iter().collect();
    topics.sort_by_key(|topic| is_well(topic));
    let is_small = partitions(cluster).count() <= UNFOLDED_BARS;
    let bars = topics.iter().scan(MAX_BARS, |room, topic| {
        let shown = topic.partitions.len().min(*room);
        *room -= shown;
        Some((topic, shown))
    });
    html! {
        section {
            h2 {
                "Topics"
                span.legend { i.archived {} "archived" i.local {} "only on brokers" i.gap {} "gap" i.kept {} "still local" }
            }
            table {
                (headings(&["Topic", "State"], &["Quota"]))
                @for (topic, shown) in bars {
                    tbody.topic {
                        tr {
                            th { (topic.topic) }
                            td { (state(&topic.state)) }
                            (figures(topic.figures.as_ref(), cluster.at_ms))
                            td.number { (topic.quota_bytes.map_or("none".into(), words::bytes)) }
                        }
                        (last_error(topic.figures.as_ref(), cluster.at_ms))
                        tr { td colspan="9" {
                            details open[is_small || !is_well(topic)] {
                                summary { (topic.partitions.len()) @if topic.partitions.len() == 1 { " partition" } @else { " partitions" } }
                                @for partition in topic.partitions.iter().take(shown) { (charts::offsets(partition)) }
                                @if shown < topic.partitions.len() { p.quiet { "The rest are in coldlog status " (topic.topic) } }
                            }
                        } }
                    }
                }
            }
        }
    }
}

fn sidecars(cluster: &v1::Cluster) -> Markup {
    html! {
        section {
            h2 { "Sidecars" }
            table {
                (headings(&["Sidecar", "State"], &["Disk free", "Full in", "Version"]))
                @for sidecar in &cluster.sidecars {
                    tbody.sidecar {
                        tr {
                            th { (sidecar.name) }
                            td { span class={ "state " (sidecar.state) } { (words::sidecar_state(sidecar)) } }
                            (figures(sidecar.figures.as_ref(), cluster.at_ms))
                            @for cell in words::disk(&sidecar.disks) { (number(&cell)) }
                            td.number { (sidecar.version) }
                        }
                        (last_error(sidecar.figures.as_ref(), cluster.at_ms))
                    }
                }
            }
        }
    }
}

fn stores(cluster: &v1::Cluster) -> Markup {
    html! {
        section {
            h2 { "Stores" }
            table {
                (headings(&["Store", "State"], &[]))
                @for store in &cluster.stores {
                    tbody.store {
                        tr {
                            th { (store.name) " " span.quiet { (store.url) } }
                            td { (state(&words::store_state(store))) }
                            (figures(store.figures.as_ref(), cluster.at_ms))
                        }
                        (last_error(store.figures.as_ref(), cluster.at_ms))
                    }
                }
            }
        }
    }
}

fn mirrors(cluster: &v1::Cluster) -> Markup {
    html! {
        section {
            h2 { "Mirrors" }
            table {
                thead { tr {
                    @for heading in ["Mirror", "Table", "State"] { th { (heading) } }
                    @for heading in ["Lag offsets", "Lag time", "Last commit"] { th.number { (heading) } }
                } }
                @for [mirror, table, how, figures @ ..] in words::mirrored_tables(cluster) {
                    tbody { tr {
                        th { (mirror) }
                        td { (table) }
                        td { (state(&how)) }
                        @for figure in &figures { (number(figure)) }
                    } }
                }
            }
        }
    }
}

fn headings(before: &[&str], after: &[&str]) -> Markup {
    html! {
        thead { tr {
            @for heading in before { th { (heading) } }
            @for heading in words::FIGURES.iter().chain(after) { th.number { (heading) } }
        } }
    }
}

fn state(state: &str) -> Markup {
    html! { span class={ "state " (state) } { (state) } }
}

fn number(text: &str) -> Markup {
    html! { td.number.quiet[text == words::UNKNOWN] { (text) } }
}

fn figures(figures: Option<&v1::Figures>, now_ms: i64) -> Markup {
    html! { @for cell in words::figures(figures, now_ms) { (number(&cell)) } }
}

fn last_error(figures: Option<&v1::Figures>, now_ms: i64) -> Markup {
    html! { @if let Some(error) = words::last_error(figures, now_ms) { tr { td.error colspan="11" { "Last error " (error) } } } }
}
