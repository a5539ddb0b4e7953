//! Generates the messages of a segment's `.meta` object, and of a bundle's manifest.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/coldlog/archive");
    let stored_form =
        protox::compile(["coldlog/archive/v1/meta.proto", "coldlog/archive/v1/bundle.proto"], ["../../proto"])?;
    Ok(prost_build::Config::new().bytes(["."]).compile_fds(stored_form)?)
}
