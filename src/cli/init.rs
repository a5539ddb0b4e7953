//! `coldlog init`.

use serde_json::json;

use super::{Common, Verdict, as_misconfiguration, data_dir::default_socket, output};
use crate::{config::Config, error::Result, grpc::Address, node::Node};

const JAR: &str = "share/coldlog/coldlog-kafka-plugin.jar";

/// Beside this binary, as in either package, or else where the .deb has it.
fn jar() -> String {
    let beside = std::env::current_exe().ok().and_then(|binary| Some(binary.parent()?.parent()?.join(JAR)));
    beside.filter(|jar| jar.exists()).map_or(format!("/usr/{JAR}"), |jar| jar.display().to_string())
}

pub async fn run(common: &Common, config: &Config) -> Result<Verdict> {
    let archive = Node::open(config, None).await?.archive;
    let created = archive.create().await.map_err(as_misconfiguration)?;
    archive.check_distinct(&archive.setup()).await?;
    for site in &archive.setup().others {
        if archive.create_site(site).await.map_err(as_misconfiguration)? {
            output::note(format_args!("Added store `{}`, {}, to the archive", site.name, site.store));
        }
    }
    let (id, store) = (archive.check().await?.hex(), archive.default_store());
    let address = Address::Unix(default_socket(&common.data_dir)?).to_string();
    let jar = jar();
    let properties = [
        ("remote.log.storage.system.enable", "true"),
        ("remote.log.storage.manager.class.name", "io.coldlog.kafka.ColdlogStorageManager"),
        ("remote.log.storage.manager.class.path", &jar),
        ("rsm.config.address", &address),
        ("remote.log.metadata.manager.class.name", "io.coldlog.kafka.ColdlogMetadataManager"),
        ("remote.log.metadata.manager.class.path", &jar),
        ("rlmm.config.address", &address),
    ];
    if common.json {
        let properties: serde_json::Map<_, _> =
            properties.iter().map(|(key, value)| (key.to_string(), json!(value))).collect();
        output::print(json!({ "archive": id, "created": created, "broker_properties": properties }))?;
    } else {
        output::note(format_args!("{} archive {id} in {store}", if created { "Made" } else { "Found" }));
        // The line break is for a file that lacks its last one.
        output::print("\n# For server.properties. Give your own path of the jar and address of the sidecar.")?;
        properties.iter().try_for_each(|(key, value)| output::print(format_args!("{key}={value}")))?;
    }
    Ok(Verdict::Clean)
}
