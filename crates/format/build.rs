//! Generates the messages of a segment's `.meta` object, of a bundle's manifest, and of a key filter.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/coldlog/archive");
    let files = ["meta", "bundle", "filter"].map(|name| format!("coldlog/archive/v1/{name}.proto"));
    let stored_form = protox::compile(files, ["../../proto"])?;
    Ok(prost_build::Config::new().bytes(["."]).compile_fds(stored_form)?)
}
