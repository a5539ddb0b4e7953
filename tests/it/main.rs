//! Tests of the real binary, through its command line and gRPC.
//!
//! Tests that need a server, such as MinIO, are ignored by default. To run them all:
//!
//! ```sh
//! scripts/with-servers cargo test --test it -- --include-ignored
//! ```
//!
//! Add `--skip real_segments::` if you do not have the sample segments that those tests read.

mod access;
mod archive_marker;
mod bad_input;
mod cache;
mod cli_cat;
mod cli_ls;
mod cli_tier;
mod cli_trim;
mod cold_reads;
mod compaction;
mod crashes;
mod damaged_objects;
mod deleted_topics;
#[cfg(feature = "mirror")]
mod deploy;
mod deploy_runs;
mod doctor;
mod doctor_stores;
mod example_broker;
mod failover;
mod false_assurance;
mod fetch;
mod flush;
mod format_1;
mod gc;
mod hdfs;
mod key_filters;
mod limits;
mod log_start_and_epochs;
mod long_partitions;
mod lookups;
mod lost_entries;
#[cfg(feature = "mirror")]
mod mirror;
mod move_and_rekey;
#[cfg(target_os = "linux")]
mod open_files;
mod overrides;
mod ownership;
mod pause;
mod policies;
mod pruned_history;
mod quota;
mod rates;
mod real_segments;
mod record_times;
mod reload;
mod replay_access;
mod replay_elections;
mod replay_fetch;
mod replay_groups;
mod replay_limits;
mod replay_offsets;
mod replay_scaling;
mod restore;
mod scaling;
mod secrets_in_flags;
mod segments;
mod serve;
mod shared_blocks;
mod slow_stores;
mod source_paths;
mod status;
mod status_at_risk;
mod status_page;
mod stopping;
mod store_credentials;
mod store_faults;
mod store_settings;
mod support;
mod throttling;
mod transactions;
mod trim;
mod upload_faults;
mod upload_stalls;
mod verify;
