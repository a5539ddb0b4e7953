//! Measures uploads and uncached reads on MinIO, directly and through the simulated cloud network.

use crate::{
    measure::Measured,
    report::{Target, figure, print_table},
    support::{
        MIB,
        archive::{Archive, s3_client},
        kafka::log::Log,
        wait::with_timeout,
    },
    workload::{SEGMENT_BYTES, Workload},
};

const MIN_SPEED_UP: f64 = 3.0;
const MAX_UPLOAD_MEMORY_MIB: usize = 256;

struct NetworkResults {
    upload: Measured,
    large_upload: Measured,
    cold_read: Measured,
    one_connection: Measured,
}

pub async fn run(bytes: usize) -> Vec<Target> {
    let many = Workload::write(bytes, SEGMENT_BYTES, Log::fill);
    let one = Workload::write(bytes, bytes, Log::fill);
    let near = measure(Archive::minio().await, &many, &one).await;
    let (archive, proxy) = Archive::behind_proxy().await;
    let _far = proxy.simulate_cloud_network();
    let far = measure(archive, &many, &one).await;

    let rows = [("Near", &near), ("Far", &far)].into_iter().flat_map(|(network, results)| {
        [
            row(network, format!("Upload, {many}"), &results.upload),
            row(network, format!("Upload, {one}"), &results.large_upload),
            row(network, format!("Cold read, {many}"), &results.cold_read),
            row(network, "Read over one connection, without a sidecar".into(), &results.one_connection),
        ]
    });
    let headings =
        ["Store", "Operation", "MiB/s", "Peak memory, MiB", "CPU seconds per GiB", "GET", "PUT", "Other requests"];
    print_table(headings, 2, rows);

    let speed_up = far.cold_read.rate() / far.one_connection.rate();
    let memory = near.large_upload.peak_memory().max(far.large_upload.peak_memory()).unwrap() / MIB;
    vec![
        (
            speed_up >= MIN_SPEED_UP,
            format!(
                "A cold read from the far store is {speed_up:.2} times as fast as one connection \
                 (target: at least {MIN_SPEED_UP})"
            ),
        ),
        (
            memory < MAX_UPLOAD_MEMORY_MIB,
            format!("Uploading {one} takes {memory} MiB of memory (target: under {MAX_UPLOAD_MEMORY_MIB})"),
        ),
    ]
}

async fn measure(archive: Archive, many: &Workload, one: &Workload) -> NetworkResults {
    let upload = Measured::on(archive.node(), many, Workload::upload).await;
    let cold_read = Measured::on(archive.node(), many, Workload::read).await;
    let one_connection = one_connection(&archive).await;
    archive.remove(".log").await;
    let large_upload = Measured::on(archive.node(), one, Workload::upload).await;
    archive.remove(".log").await;
    NetworkResults { upload, large_upload, cold_read, one_connection }
}

/// Measures the best throughput of a single connection, with one GET for each whole segment and no sidecar.
async fn one_connection(archive: &Archive) -> Measured {
    let bucket = archive.bucket();
    let client = s3_client(&bucket.endpoint);
    let keys = archive.keys(".log").await;
    Measured::of(async {
        let mut bytes = 0;
        for key in keys.iter().take(4) {
            let request = client.get_object().bucket(&bucket.name).key(format!("{}{key}", bucket.prefix));
            let mut body = with_timeout(key, request.send()).await.unwrap().body;
            while let Some(piece) = with_timeout(key, body.try_next()).await.unwrap() {
                bytes += piece.len();
            }
        }
        bytes
    })
    .await
}

fn row(network: &str, work: String, measured: &Measured) -> [String; 8] {
    let requests = &measured.requests;
    [
        network.into(),
        work,
        format!("{:.0}", measured.rate()),
        figure(measured.peak_memory().map(|bytes| (bytes / MIB) as f64), 0),
        figure(measured.cpu(), 2),
        requests.gets.to_string(),
        requests.puts.to_string(),
        requests.others.to_string(),
    ]
}
