//! Generates the API twice: the client for the library, and the servers, which stay private, for the binary.

use std::{env, error::Error, fs, path::PathBuf};

use protox::prost::Message;

const API: [&str; 3] = ["coldlog/v1/admin.proto", "coldlog/v1/segments.proto", "coldlog/v1/tiering.proto"];
/// The messages of operations.proto are also the commands' JSON, and parts of heartbeats.
const AS_JSON: &str = "coldlog/v1/operations.proto";
const STORED_FORM: [&str; 1] = ["coldlog/archive/v1/meta.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let servers = out.join("servers");
    fs::create_dir_all(&servers)?;

    let api = protox::compile(API, ["proto"])?;
    fs::write(out.join("api.descriptors"), api.encode_to_vec())?;
    let as_json = api.file.iter().filter(|file| file.name() == AS_JSON).flat_map(|file| &file.message_type);
    let mut client = tonic_prost_build::configure().build_server(false).bytes(".").btree_map(".");
    for name in as_json.map(|message| message.name()).chain(["OffsetRange"]) {
        let derive = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        client = client.message_attribute(format!(".coldlog.v1.{name}"), derive);
    }
    client.compile_fds(api.clone())?;
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".coldlog.v1", "::coldlog::v1")
        .out_dir(servers)
        .compile_fds(api)?;
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(STORED_FORM, ["proto"])?)?;
    Ok(())
}
