//! Tests that running processes keep their state, and that `status` stays correct, when superseded control commands are
//! deleted from the history.

use crate::support::{
    archive::Archive,
    proxy::{Fault, Op, on},
};

const FIRST_CHANGE: &str = "control/changes/0000000001-";

#[tokio::test]
async fn status_distinguishes_pruned_new_and_lost_control_commands() {
    let archive = Archive::directory().await;
    let operator = archive.node();
    for command in [&["pause"][..], &["resume"], &["policy", "set", "orders", "quota=1GB"]] {
        operator.run(command).await.succeeded();
    }
    // This sidecar polls once an hour, so its heartbeat keeps the state from before the pruning.
    let _sidecar = archive.sidecar().await;
    let sidecar_status = async || {
        let sidecar =
            operator.status_when("a heartbeat", |status| !status.sidecars.is_empty()).await.sidecars.remove(0);
        (sidecar.up_to_date, sidecar.differs_in)
    };

    archive.remove(FIRST_CHANGE).await;
    assert_eq!(sidecar_status().await, (true, vec![]));
    operator.run(&["pause", "orders"]).await.succeeded();
    assert_eq!(sidecar_status().await, (false, vec![]));
    archive.remove("control/changes/0000000003-").await;
    assert_eq!(sidecar_status().await, (false, vec!["history".into()]));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_control_command_that_is_pruned_after_it_was_listed_is_skipped() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let operator = archive.node();
    for command in ["pause", "resume"] {
        operator.run(&[command]).await.succeeded();
    }
    let absent = Fault::Reply(404, "<Error><Code>NoSuchKey</Code></Error>");
    let still_listed = proxy.always(on(Op::Get, FIRST_CHANGE), absent);
    operator.run(&["policy", "history"]).await.exited(1, &["is listed but was not found"]);
    still_listed.lift();

    let hold = proxy.once(on(Op::Get, FIRST_CHANGE), Fault::Hold);
    let history = hold.interpose(operator.run(&["policy", "history"]), archive.remove(FIRST_CHANGE)).await.succeeded();
    assert!(history.text().contains("resume") && !history.text().contains("pause"), "{}", history.text());
}
