//! x

use coldlog_common::error::Result;

use super::{Index, Setup, admission::wrong_key};

const MAX_SAMPLES: usize = 32;

/// An archive can have encrypted segments and no fingerprint yet. Wrong bytes must not become the recorded ones.
pub(super) async fn check_key_against_segments(index: &Index, setup: &Setup, name: &str) -> Result<()> {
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
                        if envelope.open(&partition.id, &setup.keys).is_ok() {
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
