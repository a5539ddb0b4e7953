//! Generates the gRPC servers, and the descriptors for server reflection. `coldlog-api` has the messages.

use std::{env, error::Error, fs, path::PathBuf};

use protox::prost::Message;

const API: [&str; 3] = ["coldlog/v1/admin.proto", "coldlog/v1/segments.proto", "coldlog/v1/tiering.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/coldlog/v1");
    let api = protox::compile(API, ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("api.descriptors"), api.encode_to_vec())?;
    let servers = tonic_prost_build::configure().build_client(false).extern_path(".coldlog.v1", "::coldlog_api::v1");
    Ok(servers.compile_fds(api)?)
}
