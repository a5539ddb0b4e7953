//! The `init` command, which creates an archive and prints the broker settings that use it.

use std::path::Path;

use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{
    config::Config,
    index::{Archive, TAKEOVER_WINDOW},
    node::Node,
};
use coldlog_format::kafka::ClusterId;
use coldlog_store::Location;
use serde_json::json;

use super::{CommandOutcome, GlobalOptions, as_misconfiguration, data_dir::default_socket, output};
use crate::grpc::Address;

const JAR: &str = "coldlog-kafka-plugin.jar";

/// Lets the operating system size the broker's send buffers. With Kafka's 100 KiB, the broker copies each response of
/// tiered data many times.
const SEND_BUFFER: (&str, &str) = ("socket.send.buffer.bytes", "-1");

/// Returns the path of the plugin's jar. It looks beside this binary and beside its `bin` directory, and falls back to
/// the path in the Debian package.
fn jar_path() -> String {
    let binary = std::env::current_exe().unwrap_or_default();
    let packaged = Path::new("share/coldlog").join(JAR);
    let candidates = [Some(binary.with_file_name(JAR)), binary.ancestors().nth(2).map(|prefix| prefix.join(&packaged))];
    let jar = candidates.into_iter().flatten().find(|jar| jar.exists());
    jar.unwrap_or_else(|| Path::new("/usr").join(packaged)).display().to_string()
}

#[derive(Args)]
pub struct Init {
    /// Print the settings with which the plugin runs the sidecar itself, instead of those for a separate sidecar
    #[arg(long)]
    embedded: bool,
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
        let sidecar = if self.embedded { vec![archive_property(common, config)?] } else { address_properties(common)? };
        print_properties(common, &archive, created, sidecar).await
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

type Property = (&'static str, String);

/// Returns the property that tells an embedded sidecar where the archive is.
fn archive_property(common: &GlobalOptions, config: &Config) -> Result<Property> {
    let absolute = |path| std::path::absolute(path).map(|path| path.display().to_string());
    Ok(match (&common.config, &config.default_store.location) {
        (Some(file), _) => ("rsm.config.config.file", absolute(file)?),
        (None, Location::Directory(path)) => ("rsm.config.store", absolute(path)?),
        (None, _) => ("rsm.config.store", common.store.clone().unwrap_or_default()),
    })
}

fn address_properties(common: &GlobalOptions) -> Result<Vec<Property>> {
    let address = Address::Unix(default_socket(&common.data_dir)?).to_string();
    Ok(vec![("rsm.config.address", address.clone()), ("rlmm.config.address", address)])
}

async fn print_properties(
    common: &GlobalOptions,
    archive: &Archive,
    created: bool,
    sidecar: Vec<Property>,
) -> Result<CommandOutcome> {
    let id = archive.stores.check_marker().await?.hex();
    let store = archive.stores.default_store();
    let jar = jar_path();
    let mut properties = vec![
        ("remote.log.storage.system.enable", "true"),
        ("remote.log.storage.manager.class.name", "io.coldlog.kafka.ColdlogStorageManager"),
        ("remote.log.storage.manager.class.path", &jar),
        ("remote.log.metadata.manager.class.name", "io.coldlog.kafka.ColdlogMetadataManager"),
        ("remote.log.metadata.manager.class.path", &jar),
    ];
    properties.extend(sidecar.iter().map(|(key, value)| (*key, value.as_str())));
    if common.json {
        let properties: serde_json::Map<_, _> =
            properties.into_iter().chain([SEND_BUFFER]).map(|(key, value)| (key.to_string(), json!(value))).collect();
        output::print(json!({ "archive": id, "created": created, "broker_properties": properties }))?;
    } else {
        output::print_note(format_args!("{} archive {id} in {store}", if created { "Made" } else { "Found" }));
        // The leading newline makes the output safe to append to a file that does not end in one.
        output::print("\n# For server.properties. Change any paths that differ on the broker.")?;
        properties.iter().try_for_each(|(key, value)| output::print(format_args!("{key}={value}")))?;
        let (key, value) = SEND_BUFFER;
        output::print(
            "# This speeds up reads of tiered data. Their consumers should also set receive.buffer.bytes=-1.",
        )?;
        output::print(format_args!("{key}={value}"))?;
    }
    Ok(CommandOutcome::Success)
}
