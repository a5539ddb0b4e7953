//! Runs `examples/broker.rs` against a real sidecar.

use crate::support::archive::{Archive, files_under};

// The example is included as a module, because `cargo test --test it` does not build examples.
#[expect(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../../examples/broker.rs"]
mod broker;

#[tokio::test]
async fn the_example_broker_serves_an_offset_that_it_deleted_locally() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log_dir = sidecar.node.log_dir();
    let mut printed = Vec::new();
    broker::run(&format!("http://{}", sidecar.addresses.listen), &log_dir, &mut printed).await.unwrap();

    assert_eq!(
        str::from_utf8(&printed).unwrap().lines().collect::<Vec<_>>(),
        [
            "wrote offsets 0..350",
            "the disk now holds 300..350",
            "offset 0, from the archive: greeting 0",
            "offset 349, from the disk: greeting 349",
        ]
    );
    assert_eq!(files_under(&log_dir).len(), 1);
    let values = archive.node().run(&["cat", "greetings", "--format", "value"]).await.succeeded();
    assert_eq!(values.text(), (0..300).map(|number| format!("greeting {number}\n")).collect::<String>());
}
