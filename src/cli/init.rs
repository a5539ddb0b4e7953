//! The `init` command, which creates an archive and prints the broker settings that use it.

use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{
    config::Config,
    index::{Archive, TAKEOVER_WINDOW},
    node::Node,
};
use coldlog_format::kafka::ClusterId;
use serde_json::json;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, data_dir::default_socket, output};
use crate::grpc::Address;

const JAR: &str = "share/coldlog/coldlog-kafka-plugin.jar";

/// Lets the operating system size the broker's send buffers. With Kafka's 100 KiB, the broker copies each response of
/// tiered data many times.
const SEND_BUFFER: (&str, &str) = ("socket.send.buffer.bytes", "-1");

/// Returns the path of the plugin's jar. It looks next to this binary's `bin` directory first, and falls back to the
/// path in the Debian package.
fn jar_path() -> String {
    let packaged = std::env::current_exe().ok().and_then(|binary| Some(binary.parent()?.parent()?.join(JAR)));
    packaged.filter(|jar| jar.exists()).map_or(format!("/usr/{JAR}"), |jar| jar.display().to_string())
}

#[derive(Args)]
pub struct Init {
    /// Make another Kafka cluster the archive's owner, which stops the current owner's uploads. Without
    /// --cluster-id, the first different cluster to write in the next 24 hours becomes the owner
    #[arg(long)]
    take_over: bool,
    /// The id of the cluster that takes the archive over, from cluster.id in its meta.properties
    #[arg(long, value_name = "ID", value_parser = ClusterId::new, requires = "take_over", allow_hyphen_values = true)]
    cluster_id: Option<ClusterId>,
}

impl Init {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let archive = Node::open(config, None).await?.archive;
        // A takeover never creates the archive, so that a mistyped URL cannot give the new cluster an empty one.
        let created = if self.take_over {
            archive.stores.check_marker().await.map(|_| false)
        } else {
            archive.stores.create_archive().await
        };
        let created = created.map_err(as_misconfiguration)?;
        archive.stores.check_distinct(&archive.setup.current()).await?;
        if !config.policies.rules.is_empty() {
            archive.admission.admit_writer(None).await.map_err(as_misconfiguration)?;
        }
        for named in &archive.setup.current().others {
            if archive.stores.add_store(named).await.map_err(as_misconfiguration)? {
                output::print_note(format_args!("Added store `{}`, {}, to the archive", named.name, named.store));
            }
        }
        if self.take_over {
            take_over(&archive, self.cluster_id).await?;
        }
        print_properties(common, &archive, created).await
    }
}

async fn take_over(archive: &Archive, cluster: Option<ClusterId>) -> Result<()> {
    let former = archive.admission.take_over(cluster.clone()).await?.filter(|former| Some(former) != cluster.as_ref());
    let hours = TAKEOVER_WINDOW.as_secs() / 3600;
    output::print_note(match (cluster, former) {
        (Some(new), Some(former)) => {
            format!("Cluster {new} now owns the archive, and {former} can no longer write to it")
        }
        (Some(new), None) => format!("Cluster {new} owns the archive"),
        (None, Some(former)) => {
            format!(
                "Cluster {former} still owns the archive. The first different cluster to write within {hours} hours \
                 becomes the owner"
            )
        }
        (None, None) => "No cluster owns the archive yet; the first cluster that writes to it becomes the owner".into(),
    });
    Ok(())
}

async fn print_properties(common: &GlobalOptions, archive: &Archive, created: bool) -> Result<CommandOutcome> {
    let id = archive.stores.check_marker().await?.hex();
    let store = archive.stores.default_store();
    let address = Address::Unix(default_socket(&common.data_dir)?).to_string();
    let jar = jar_path();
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
            properties.into_iter().chain([SEND_BUFFER]).map(|(key, value)| (key.to_string(), json!(value))).collect();
        output::print(json!({ "archive": id, "created": created, "broker_properties": properties }))?;
    } else {
        output::print_note(format_args!("{} archive {id} in {store}", if created { "Made" } else { "Found" }));
        // The leading newline makes the output safe to append to a file that does not end in one.
        output::print(
            "\n# For server.properties. Change the jar's path and the sidecar's address if they differ on the broker.",
        )?;
        properties.iter().try_for_each(|(key, value)| output::print(format_args!("{key}={value}")))?;
        let (key, value) = SEND_BUFFER;
        output::print(
            "# This speeds up reads of tiered data. Their consumers should also set receive.buffer.bytes=-1.",
        )?;
        output::print(format_args!("{key}={value}"))?;
    }
    Ok(CommandOutcome::Success)
}
