//! Counts store requests with MinIO's own metrics, which adds no overhead to the requests being measured.

use std::ops::Sub;

use crate::support::{archive::minio_endpoint, http};

#[derive(Default)]
pub struct Requests {
    pub gets: i64,
    pub puts: i64,
    pub others: i64,
}

impl Requests {
    pub async fn so_far() -> Self {
        let page = http::get(minio_endpoint().trim_start_matches("http://"), "/minio/metrics/v3/api/requests").await;
        let mut requests = Self::default();
        for series in page.lines().filter_map(|line| line.strip_prefix("minio_api_requests_total{name=\"")) {
            let total = match series.split_once('"').unwrap().0 {
                "GetObject" => &mut requests.gets,
                "PutObject" | "PutObjectPart" => &mut requests.puts,
                _ => &mut requests.others,
            };
            *total += series.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap() as i64;
        }
        requests
    }
}

impl Sub for Requests {
    type Output = Self;

    fn sub(self, before: Self) -> Self {
        Self { gets: self.gets - before.gets, puts: self.puts - before.puts, others: self.others - before.others }
    }
}
