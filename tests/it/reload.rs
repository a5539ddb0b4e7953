//! Tests reading the configuration file in different encodings, and reloading it while the sidecar runs.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::log::Log,
    node::Node,
    sidecar::Sidecar,
    stores::{ENCRYPTED_RULE, Stores},
    wait::until,
};

fn rewrite(sidecar: &Sidecar, text: &str) {
    fs::write(sidecar.node.root().join("coldlog.toml"), text).unwrap();
}

async fn await_reloads(sidecar: &Sidecar, count: usize) {
    until("a reload", async || sidecar.stderr.text().matches("reloaded the configuration").count() == count).await;
}

async fn await_refusal(sidecar: &Sidecar, words: &[&str]) {
    let is_expected = |error: String| error.contains(words[0]);
    until(words[0], async || sidecar.status().await.config_error.is_some_and(is_expected)).await;
    assert_mentions(&sidecar.status().await.config_error.unwrap(), words);
}

#[tokio::test]
async fn a_valid_change_takes_effect_and_an_invalid_one_keeps_the_old_configuration() {
    let stores = Stores::directories().await;
    let log = Log::with_records("payments.eu", 300);
    let sidecar = stores.node("").without("stores.vault").serve().await;
    sidecar.roll_at(&log, &[0, 100]).await;

    let good = stores.node(ENCRYPTED_RULE);
    rewrite(&sidecar, &good.config_text());
    await_reloads(&sidecar, 1).await;
    sidecar.roll_at(&log, &[100, 200]).await;
    assert_eq!(stores.vault.keys(".log").await.len(), 1);

    fs::write(sidecar.node.root().join("other.key"), "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=").unwrap();
    let uninitialized = Archive::uninitialized();
    let foreign = Archive::directory().await;
    for (bad, words) in [
        (stores.node("[[topics]]\nmatch = '*'\nstor = 'vault'"), ["topics.stor", "did you mean `store`"]),
        (uninitialized.add_to(stores.node(""), "new"), ["`new`", "coldlog init"]),
        (foreign.add_to(stores.node(""), "default"), ["another archive", "`default`"]),
        (stores.node("").without("stores.vault"), ["cannot be removed", "coldlog move payments.eu"]),
        (stores.node(""), ["no topic rules", "--config"]),
        (stores.vault.add_to(stores.node(""), "twin"), ["same marker", "`twin`"]),
        (stores.node("").set("keys.main", "file", "other.key"), ["key `main` has changed", "new name"]),
    ] {
        rewrite(&sidecar, &bad.config_text());
        await_refusal(&sidecar, &words).await;
    }
    sidecar.roll_at(&log, &[200, 300]).await;
    assert_eq!(stores.vault.keys(".log").await.len(), 2);
    sidecar.assert_fetches(&log, 0..300).await;

    rewrite(&sidecar, &good.config_text());
    until("the refusal to end", async || sidecar.status().await.config_error.is_none()).await;
}

#[tokio::test]
async fn sighup_reloads_even_a_file_that_has_not_changed() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    kill_process(Pid::from_raw(sidecar.pid() as i32).unwrap(), Signal::HUP).unwrap();
    await_reloads(&sidecar, 1).await;
    sidecar.assert_healthy().await;
}

#[tokio::test]
async fn a_file_may_have_a_bom_crlf_line_ends_or_utf_16() {
    let node = Node::new();
    let key = "\u{feff}BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=\r\n";
    fs::write(node.root().join("열쇠 하나.key"), key).unwrap();
    let text = "\u{feff}[stores.default]\r\nurl = \"보관 함/\"\r\n[keys.main]\r\nfile = '열쇠 하나.key'\r\n[cache]\r\ndisk = \"10GB\"\r\n\
        [[topics]]\r\nmatch = \"*\"\r\ncompression = \"ZSTD\"\r\nretention = \"7 days\"\r\nretention_size = \"10 GiB\"\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        fs::write(node.root().join("saved.toml"), bytes).unwrap();
        node.run(&["init", "--config", "saved.toml"]).await.succeeded();
        assert!(node.root().join("보관 함/archive").exists());
        let topic =
            node.run(&["policy", "t", "--json", "--config", "saved.toml"]).await.succeeded().json()["topics"][0].take();
        assert_eq!(topic["compression"], "zstd");
        assert_eq!([&topic["retention_ms"], &topic["retention_bytes"]], [604_800_000u64, 10 << 30]);
    }
}

#[tokio::test]
async fn a_bad_key_file_is_named_and_not_shown() {
    let node = Archive::directory().await.node().set("keys.main", "file", "main.key");
    fs::write(node.root().join("main.key"), "hunter2").unwrap();
    let refused = node.run(&["serve"]).await.exited(2, &["coldlog.toml, line", "keys.main.file", "openssl rand"]);
    assert!(!refused.stderr.contains("hunter2"));
}
