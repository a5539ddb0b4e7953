//! Renders the status page. The page has no scripts, and the template escapes every value.

use coldlog_api::v1;
use coldlog_core::cluster::status::{is_archived, total_lag};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts;
use crate::format;

/// The maximum number of partitions that the page draws.
const MAX_BARS: usize = 5000;
/// If the cluster has more partitions than this, healthy topics start collapsed.
const MAX_EXPANDED_BARS: usize = 64;
/// Kafka looks for segments to upload every 30 s, so a busy cluster always has lag that is younger than this.
const USUAL_LAG_MS: u64 = 5 * 60_000;

/// Renders the whole page. `sidecar` is the name of the sidecar that serves it.
pub fn render(cluster: &v1::Cluster, sidecar: &str) -> Markup {
    let summary = summarize(cluster);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="60";
                link rel="icon" href="data:,";
                title { "coldlog: " (summary.text) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "coldlog" }
                    span #verdict class={ "state " (summary.css_class) } { (summary.text) }
                    span.quiet { "reported by " (sidecar) " at " (format::time(cluster.at_ms)) }
                }
                @for problem in &cluster.problems { p.notice.problem { (problem) } }
                @for pause in format::pauses(cluster) { p.notice.pause { (pause) } }
                (overview(cluster))
                (topics(cluster))
                (sidecars(cluster))
                (stores(cluster))
                @if !cluster.backups.is_empty() { (backups(cluster)) }
                @if !cluster.mirrors.is_empty() { (mirrors(cluster)) }
                @for reason in &cluster.unknown_reasons { p.quiet.reason { (reason) } }
            }
        }
    }
}

fn partitions(cluster: &v1::Cluster) -> impl Iterator<Item = &v1::PartitionStatus> {
    cluster.topics.iter().flat_map(|topic| &topic.partitions)
}

/// The state of the whole cluster in a few words, for the page's title and header.
struct Summary {
    css_class: &'static str,
    text: String,
}

fn summarize(cluster: &v1::Cluster) -> Summary {
    let count = |state: &str| partitions(cluster).filter(|partition| partition.state == state).count();
    let plural = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let summary = |css_class, text| Summary { css_class, text };
    let overdue =
        partitions(cluster).filter(|partition| partition.lag.is_some_and(|lag| lag.age_ms > USUAL_LAG_MS)).count();
    if !cluster.problems.is_empty() {
        summary("failing", plural(cluster.problems.len(), "problem"))
    } else if overdue > 0 {
        summary("behind", format!("{} over 5 min behind", plural(overdue, "partition")))
    } else if count("unknown") > 0 {
        summary("unknown", format!("lag unknown for {}", plural(count("unknown"), "partition")))
    } else if count("ok") + count("behind") + count("backed-up") == 0 {
        summary("unknown", "no topic is being archived".into())
    } else {
        summary("ok", "uploads are keeping up".into())
    }
}

fn overview(cluster: &v1::Cluster) -> Markup {
    let store_figures = || cluster.stores.iter().map(|store| store.figures.clone().unwrap_or_default());
    let archived: Option<u64> = store_figures().map(|figures| figures.archived_bytes).sum();
    let lag = total_lag(store_figures().map(|figures| figures.lag));
    let money = format::money;
    html! {
        section.overview {
            p #at-risk { (format::cluster_at_risk(cluster)) }
            dl {
                div { dt { "Stored" } dd { (format::or_unknown(archived, format::bytes)) } }
                div { dt { "Lag" } dd { (format::or_unknown(lag, |lag| format::bytes(lag.bytes))) } }
                div { dt { "Estimated monthly storage cost" } dd #storage-cost { (money(cluster.monthly_storage_cost)) } }
                div { dt { "Estimated monthly request cost" } dd #request-cost { (money(cluster.monthly_request_cost)) } }
            }
            (charts::throughput(&cluster.throughput, cluster.at_ms))
        }
    }
}

fn topics(cluster: &v1::Cluster) -> Markup {
    let is_healthy = |topic: &v1::TopicStatus| topic.state == "ok" || !is_archived(&topic.state);
    let mut topics: Vec<&v1::TopicStatus> = cluster.topics.iter().collect();
    topics.sort_by_key(|topic| (is_healthy(topic), !is_archived(&topic.state)));
    let is_small = partitions(cluster).count() <= MAX_EXPANDED_BARS;
    let bars = topics.iter().scan(MAX_BARS, |bars_left, topic| {
        let shown = topic.partitions.len().min(*bars_left);
        *bars_left -= shown;
        Some((topic, shown))
    });
    html! {
        section {
            h2 {
                "Topics"
                span.legend { i.archived {} "archived" i.local {} "only on brokers" i.gap {} "gap" i.kept {} "still local" }
            }
            table {
                (headings(&["Topic", "State"], &format::AT_RISK_HEADINGS, &["Monthly cost", "Quota"]))
                @for (topic, shown) in bars {
                    tbody.topic {
                        tr {
                            th { (topic.topic) }
                            td { (state(&topic.state)) }
                            @for cell in format::at_risk(topic.at_risk) { (number(&cell)) }
                            (figures(topic.figures.as_ref(), cluster.at_ms))
                            (number(&format::money(topic.monthly_storage_cost)))
                            td.number { (topic.quota_bytes.map_or("none".into(), format::bytes)) }
                        }
                        (last_error(topic.figures.as_ref(), cluster.at_ms))
                        tr { td colspan="13" {
                            details open[is_small || !is_healthy(topic)] {
                                summary { (topic.partitions.len()) @if topic.partitions.len() == 1 { " partition" } @else { " partitions" } }
                                @for partition in topic.partitions.iter().take(shown) { (charts::offsets(partition)) }
                                @if shown < topic.partitions.len() { p.quiet { "To see the other partitions, run coldlog status " (topic.topic) } }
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
                (headings(&["Sidecar", "State"], &[], &["Disk free", "Full in", "Version"]))
                @for sidecar in &cluster.sidecars {
                    tbody.sidecar {
                        tr {
                            th { (sidecar.name) }
                            td { span class={ "state " (sidecar.state) } { (format::sidecar_state(sidecar)) } }
                            (figures(sidecar.figures.as_ref(), cluster.at_ms))
                            @let disk = format::fullest_disk(&sidecar.disks);
                            (number(&disk.free))
                            (number(&disk.full_in))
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
                (headings(&["Store", "State"], &[], &[]))
                @for store in &cluster.stores {
                    tbody.store {
                        tr {
                            th { (store.name) " " span.quiet { (store.url) } }
                            td { (state(&format::store_state(store))) }
                            (figures(store.figures.as_ref(), cluster.at_ms))
                        }
                        (last_error(store.figures.as_ref(), cluster.at_ms))
                    }
                }
            }
        }
    }
}

fn backups(cluster: &v1::Cluster) -> Markup {
    html! {
        section {
            h2 { "Backups" }
            table {
                thead { tr {
                    @for heading in ["Backup", "State"] { th { (heading) } }
                    @for heading in ["Partitions", "Missed offsets", "Last checkpoint"] { th.number { (heading) } }
                } }
                @for [name, backup_state, figures @ ..] in format::backups(cluster) {
                    tbody { tr {
                        th { (name) }
                        td { (state(&backup_state)) }
                        @for figure in &figures { (number(figure)) }
                    } }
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
                @for [mirror, table, table_state, figures @ ..] in format::mirrored_tables(cluster) {
                    tbody { tr {
                        th { (mirror) }
                        td { (table) }
                        td { (state(&table_state)) }
                        @for figure in &figures { (number(figure)) }
                    } }
                }
            }
        }
    }
}

/// Renders a table's header, with the headings of its text columns, and of the numbers around the figures.
fn headings(texts: &[&str], before: &[&str], after: &[&str]) -> Markup {
    html! {
        thead { tr {
            @for heading in texts { th { (heading) } }
            @for heading in before.iter().chain(&format::FIGURE_HEADINGS).chain(after) { th.number { (heading) } }
        } }
    }
}

fn state(state: &str) -> Markup {
    html! { span class={ "state " (state) } { (state) } }
}

fn number(text: &str) -> Markup {
    html! { td.number.quiet[text == format::UNKNOWN] { (text) } }
}

fn figures(figures: Option<&v1::Figures>, now_ms: i64) -> Markup {
    html! { @for cell in format::figures(figures, now_ms) { (number(&cell)) } }
}

fn last_error(figures: Option<&v1::Figures>, now_ms: i64) -> Markup {
    html! { @if let Some(error) = format::last_error(figures, now_ms) { tr { td.error colspan="13" { "Last error " (error) } } } }
}
