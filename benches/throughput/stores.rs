//! Measures each store back end, and compression and encryption on MinIO, with JSON records.

use std::sync::LazyLock;

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use crate::{
    measure::Measured,
    report::{Target, figure, print_table},
    support::{
        MIB,
        archive::{minio_endpoint, required_env},
        kafka::log::Log,
        node::Node,
    },
    workload::{SEGMENT_BYTES, Workload},
};

const READS: usize = 3;
const MIN_ENCRYPTED_RATE_RATIO: f64 = 0.7;

struct Case {
    store: &'static str,
    transform: &'static str,
    url: String,
    upload: Option<Measured>,
    reads: Vec<Measured>,
}

pub async fn run(bytes: usize) -> Vec<Target> {
    let workload = Workload::write(bytes, SEGMENT_BYTES, fill_with_json);
    let directory = TempDir::new().unwrap();
    let minio = format!("s3://{}", required_env("COLDLOG_TEST_S3_BUCKET"));
    let mut cases = [
        ("MinIO", "none", minio.clone()),
        ("MinIO", "AES-256-GCM", minio.clone()),
        ("MinIO", "zstd", minio.clone()),
        ("MinIO", "zstd, AES-256-GCM", minio),
        ("A directory", "none", directory.path().display().to_string()),
        ("HDFS", "none", required_env("COLDLOG_TEST_HDFS_URL")),
        ("Azurite", "none", format!("az://{}", required_env("COLDLOG_TEST_AZURE_CONTAINER"))),
        ("fake-gcs-server", "none", format!("gs://{}", required_env("COLDLOG_TEST_GCS_BUCKET"))),
    ]
    .map(|(store, transform, root)| {
        let url = format!("{root}/{:016x}", rand::random::<u64>());
        Case { store, transform, url, upload: None, reads: Vec::new() }
    });
    for case in &mut cases {
        case.node().run(&["init"]).await.succeeded();
        case.upload = Some(Measured::on(case.node(), &workload, Workload::upload).await);
    }
    // The cases take turns, so that a slow period on the machine affects them all equally.
    for _ in 0..READS {
        for case in &mut cases {
            case.reads.push(Measured::on(case.node(), &workload, Workload::read).await);
            case.reads.sort_by_key(|read| std::cmp::Reverse(read.elapsed));
        }
    }

    let mut rows = Vec::new();
    for case in &cases {
        rows.push(case.row(workload.bytes()).await);
    }
    let headings = [
        "Store",
        "Transform",
        "Stored size",
        "Upload, MiB/s",
        "Upload, CPU seconds per GiB",
        "Cold read, MiB/s",
        "Cold read, CPU seconds per GiB",
    ];
    print_table(headings, 2, rows);
    let ratio = cases[1].median_read().rate() / cases[0].median_read().rate();
    let target = format!(
        "Encrypted reads run at {ratio:.2} of the unencrypted rate (target: at least {MIN_ENCRYPTED_RATE_RATIO})"
    );
    vec![(ratio >= MIN_ENCRYPTED_RATE_RATIO, target)]
}

impl Case {
    fn node(&self) -> Node {
        let mut rule = "[[topics]]\nmatch = '*'\n".to_owned();
        if self.transform.contains("zstd") {
            rule += "compression = 'zstd'\n";
        }
        if self.transform.contains("AES") {
            rule += "encryption_key = 'main'\n";
        }
        let node = Node::new().key("main", 1).with(&rule).set("stores.default", "url", self.url.as_str());
        let servers = ["AZURE_STORAGE_CONNECTION_STRING", "STORAGE_EMULATOR_HOST", "AWS_REGION"];
        let node = servers.into_iter().fold(node, |node, name| node.env(name, &required_env(name)));
        node.env("AWS_ENDPOINT_URL", &minio_endpoint())
    }

    fn median_read(&self) -> &Measured {
        &self.reads[READS / 2]
    }

    async fn row(&self, bytes: usize) -> [String; 7] {
        let listing = self.node().ls("bench").await;
        let sizes = listing["segments"].as_array().unwrap().iter().map(|segment| segment["stored_size"].as_f64());
        let upload = self.upload.as_ref().unwrap();
        let read = self.median_read();
        [
            self.store.into(),
            self.transform.into(),
            format!("{:.0}%", 100.0 * sizes.sum::<Option<f64>>().unwrap() / bytes as f64),
            format!("{:.0}", upload.rate()),
            figure(upload.cpu(), 2),
            format!("{:.0} ({:.0}–{:.0})", read.rate(), self.reads[0].rate(), self.reads[READS - 1].rate()),
            figure(read.cpu(), 2),
        ]
    }
}

fn fill_with_json(log: &mut Log, size: usize) -> &mut Log {
    /// The JSON text is far longer than a block, so no block contains the same text twice.
    static EVENTS: LazyLock<Bytes> = LazyLock::new(|| {
        let mut random = StdRng::seed_from_u64(1);
        let mut text = String::new();
        while text.len() < 16 * MIB {
            let event = serde_json::json!({
                "id": format!("{:032x}", random.random::<u128>()),
                "time": 1_700_000_000_000 + text.len(),
                "customer": random.random_range(0..1_000_000),
                "action": (["viewed", "added", "bought", "returned"][random.random_range(0..4)]),
                "page": format!("https://shop.example/products/{}", random.random_range(0..50_000)),
                "amount_cents": random.random_range(0..100_000),
            });
            text += &event.to_string();
        }
        text.into()
    });
    log.fill_with(size, |offset, length| {
        let from = offset as usize * length % (EVENTS.len() - length);
        EVENTS.slice(from..from + length)
    })
}
