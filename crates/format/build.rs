//! Generates the messages of a segment's `.meta` object.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/coldlog/archive");
    let stored_form = protox::compile(["coldlog/archive/v1/meta.proto"], ["../../proto"])?;
    Ok(prost_build::Config::new().bytes(["."]).compile_fds(stored_form)?)
}
