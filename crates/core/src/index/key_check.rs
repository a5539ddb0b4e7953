//! Tests an encryption key against stored segments before its fingerprint is recorded.
//!
//! An archive can contain encrypted segments and have no fingerprint for their key yet. Without this test, a wrong key
//! could be recorded as the right one.

use coldlog_common::error::Result;

use super::{ArchiveSetup, Index, admission::wrong_key};

/// The maximum number of topics, and of segments, that are examined.
const MAX_SAMPLES: usize = 32;

/// Fails if the sample contains segments encrypted under this key name and the key opens none of them.
///
/// The sample consists of the first and last segments of the partitions whose policy uses the key.
pub(super) async fn check_key_against_segments(index: &Index, setup: &ArchiveSetup, name: &str) -> Result<()> {
    let archive = &index.archive;
    let mut topics = index.topic_names().await?;
    topics.retain(|topic| archive.setup.policy(topic).encryption_key.as_deref() == Some(name));
    let mut has_failed = false;
    let mut samples = 0;
    'topics: for topic in topics.iter().take(MAX_SAMPLES) {
        for partition in index.partitions_named(topic).await? {
            let view = match partition.view().await {
                Err(error) if error.is_transient() => return Err(error),
                Err(_) => continue,
                Ok(view) => view,
            };
            for entry in view.live().next().into_iter().chain(view.live().next_back()) {
                match archive.objects.envelope(&partition.id, entry).await {
                    Ok(envelope) if envelope.key_name() == Some(name) => {
                        if envelope.unpack(&partition.id, &setup.keys).is_ok() {
                            return Ok(());
                        }
                        has_failed = true;
                    }
                    Err(error) if error.is_transient() => return Err(error),
                    _ => {}
                }
                samples += 1;
                if samples >= MAX_SAMPLES {
                    break 'topics;
                }
            }
        }
    }
    if has_failed { Err(wrong_key(name)) } else { Ok(()) }
}
