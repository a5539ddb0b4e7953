//! Generates the gRPC client and its messages.

use std::error::Error;

const API: [&str; 3] = ["coldlog/v1/admin.proto", "coldlog/v1/segments.proto", "coldlog/v1/tiering.proto"];
/// The messages in this file are also the commands' JSON output, and parts of heartbeats.
const JSON_MESSAGES: &str = "coldlog/v1/operations.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto/coldlog/v1");
    let api = protox::compile(API, ["../../proto"])?;
    let json_messages = api.file.iter().filter(|file| file.name() == JSON_MESSAGES).flat_map(|file| &file.message_type);
    let mut client = tonic_prost_build::configure().build_server(false).bytes(".").btree_map(".");
    for name in json_messages.map(|message| message.name()).chain(["OffsetRange"]) {
        let derive = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        client = client.message_attribute(format!(".coldlog.v1.{name}"), derive);
    }
    Ok(client.compile_fds(api)?)
}
