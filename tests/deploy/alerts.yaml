# For `promtool test rules`. Each alert has series that should fire it, and series that should not.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'coldlog_oldest_upload_age_seconds{instance="a"}', values: '0+60x10' }
      - { series: 'coldlog_oldest_upload_age_seconds{instance="b"}', values: '20x10' }
    alert_rule_test:
      - alertname: ColdlogUploadStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "An upload on a has run for over 5 minutes, not counting waits for a rate limit." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_lag_bytes{instance="a",topic="t"}', values: '0+1000x70' }
      - { series: 'coldlog_lag_seconds{instance="a",topic="t"}', values: '0+60x70' }
      - { series: 'coldlog_lag_bytes{instance="follower",topic="t"}', values: '0x39 1000x30' }
      - { series: 'coldlog_lag_seconds{instance="follower",topic="t"}', values: '9000+60x70' }
    alert_rule_test:
      - alertname: ColdlogLagGrowing
        eval_time: 70m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, topic: t }
            exp_annotations: { summary: "The unarchived segments of t on a keep growing." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_store_up{instance="a",store="s"}', values: '1 0 0 0' }
      - { series: 'coldlog_store_up{instance="b",store="s"}', values: '1 1 1 0' }
    alert_rule_test:
      - alertname: ColdlogStoreDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, store: s }
            exp_annotations: { summary: "a cannot use store s." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_errors_total{instance="a",stage="read"}', values: '0+1x15' }
      - { series: 'coldlog_errors_total{instance="b",stage="read"}', values: '0 1x14' }
    alert_rule_test:
      - alertname: ColdlogErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, stage: read }
            exp_annotations: { summary: "a keeps failing in stage read." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_quota_used_bytes{topic="t"}', values: '11' }
      - { series: 'coldlog_quota_bytes{topic="t"}', values: '10' }
      - { series: 'coldlog_quota_used_bytes{topic="u"}', values: '10' }
      - { series: 'coldlog_quota_bytes{topic="u"}', values: '10' }
    alert_rule_test:
      - alertname: ColdlogQuotaExceeded
        eval_time: 0m
        exp_alerts:
          - exp_labels: { severity: warning, topic: t }
            exp_annotations: { summary: "t is over its quota." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_disk_full_in_seconds{instance="a",log_dir="/k"}', values: '9000x20' }
      - { series: 'coldlog_disk_full_in_seconds{instance="b",log_dir="/k"}', values: '90000x20' }
    alert_rule_test:
      - alertname: ColdlogDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, log_dir: /k }
            exp_annotations: { summary: "/k on a will be full within 4 hours." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_config_refused{instance="a"}', values: '1x5' }
      - { series: 'coldlog_config_refused{instance="b"}', values: '0x5' }
    alert_rule_test:
      - alertname: ColdlogConfigRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a rejected its configuration file, and would fail to restart with it." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_scrub_problems{instance="a",kind="short"}', values: '1' }
      - { series: 'coldlog_scrub_problems{instance="a",kind="unchecked"}', values: '1' }
    alert_rule_test:
      - alertname: ColdlogArchiveDamaged
        eval_time: 0m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, kind: short }
            exp_annotations: { summary: "The scrub on a has found problems of the kind short." }
  - interval: 1m
    input_series:
      - { series: 'up{instance="a"}', values: '1 0x9' }
      - { series: 'coldlog_build_info{instance="a"}', values: '1 stale' }
      - { series: 'up{instance="not-a-sidecar"}', values: '1 0x9' }
    alert_rule_test:
      - alertname: ColdlogSidecarDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a does not answer." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_replay_refusals_total{instance="a",cause="gap"}', values: '0+1x15' }
      - { series: 'coldlog_replay_refusals_total{instance="a",cause="limit"}', values: '0 1x14' }
      - { series: 'coldlog_replay_refusals_total{instance="a",cause="write"}', values: '0+1x15' }
    alert_rule_test:
      - alertname: ColdlogReplayRefusing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, cause: gap }
            exp_annotations: { summary: "a keeps refusing consumers, with the cause gap." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_mirror_failing{instance="a",table="t"}', values: '1x30' }
      - { series: 'coldlog_mirror_failing{instance="a",table="brief"}', values: '0x25 1x5' }
      - { series: 'coldlog_mirror_errors_total{instance="a",table="t",stage="decode"}', values: '0x25 1x5' }
      - { series: 'coldlog_mirror_skipped_offsets_total{instance="a",table="u",cause="retention"}', values: '0x25 9x5' }
      - { series: 'coldlog_mirror_skipped_offsets_total{instance="a",table="new",cause="start"}', values: '0x25 9x5' }
      - { series: 'coldlog_mirror_commit_seconds_bucket{instance="a",le="0.5"}', values: '0+98x30' }
      - { series: 'coldlog_mirror_commit_seconds_bucket{instance="a",le="1.0"}', values: '0+100x30' }
      - { series: 'coldlog_mirror_commit_seconds_bucket{instance="a",le="+Inf"}', values: '0+100x30' }
      - { series: 'coldlog_mirror_commit_seconds_bucket{instance="b",le="0.5"}', values: '0+999x30' }
      - { series: 'coldlog_mirror_commit_seconds_bucket{instance="b",le="+Inf"}', values: '0+1000x30' }
      - { series: 'coldlog_mirror_source_silence_seconds{instance="a",table="dead"}', values: '0+60x30' }
      - { series: 'coldlog_mirror_source_silence_seconds{instance="a",table="quiet"}', values: '10x30' }
      - { series: 'coldlog_mirror_metadata_bytes{instance="a",table="t"}', values: '10000001x30' }
      - { series: 'coldlog_mirror_metadata_bytes{instance="a",table="u"}', values: '9999999x30' }
    alert_rule_test:
      - alertname: ColdlogMirrorFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, table: t }
            exp_annotations: { summary: "a keeps failing to mirror t." }
      - alertname: ColdlogMirrorLeavingOut
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, table: t }
            exp_annotations: { summary: "The mirror has skipped records that belong in t." }
          - exp_labels: { severity: warning, instance: a, table: u }
            exp_annotations: { summary: "The mirror has skipped records that belong in u." }
      - alertname: ColdlogMirrorSourceSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, table: dead }
            exp_annotations: { summary: "Debezium has sent no change and no heartbeat for dead in 10 minutes." }
      - alertname: ColdlogMirrorCommitsSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The commits of a take over 500 ms at p99." }
      - alertname: ColdlogMirrorMetadataLarge
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, table: t }
            exp_annotations: { summary: "The metadata of t is over 10 MB." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_at_risk_seconds{instance="a",topic="t",archived="true"}', values: '86401+60x15' }
      - { series: 'coldlog_at_risk_seconds{instance="a",topic="busy",archived="true"}', values: '0+60x15' }
      - { series: 'coldlog_at_risk_seconds{instance="a",topic="scratch",archived="false"}', values: '900000+60x15' }
      - { series: 'coldlog_cache_failing{instance="a"}', values: '1x15' }
      - { series: 'coldlog_cache_failing{instance="b"}', values: '0 1x14' }
    alert_rule_test:
      - alertname: ColdlogRecordsAtRisk
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, topic: t }
            exp_annotations: { summary: "t has records that have existed only on the brokers for over a day." }
      - alertname: ColdlogCacheFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a cannot write to its disk cache." }
  - interval: 1m
    input_series:
      - { series: 'coldlog_at_risk_seconds{instance="a",topic="current",archived="true"}', values: '86401+60x90' }
      - { series: 'coldlog_backup_lag_seconds{instance="b",topic="current"}', values: '3x90' }
      - { series: 'coldlog_backup_lag_seconds{instance="b",topic="late"}', values: '0+60x90' }
      - { series: 'coldlog_backup_failing_partitions{instance="b",topic="late"}', values: '2x90' }
      - { series: 'coldlog_backup_failing_tasks{instance="c"}', values: '0x90' }
      - { series: 'coldlog_backup_checkpoint_age_seconds{instance="c"}', values: '3x90' }
      - { series: 'coldlog_backup_checkpoint_age_seconds{instance="d"}', values: '0+60x90' }
      - { series: 'coldlog_backup_missed_offsets_total{instance="b",topic="late"}', values: '5x90' }
      - { series: 'coldlog_backup_missed_offsets_total{instance="b",topic="current"}', values: '0x90' }
    alert_rule_test:
      - { alertname: ColdlogRecordsAtRisk, eval_time: 15m, exp_alerts: [] }
      - alertname: ColdlogBackupBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: b, topic: late }
            exp_annotations: { summary: "The backup of late is over a minute behind." }
      - alertname: ColdlogBackupFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: b }
            exp_annotations: { summary: "b keeps failing to back up the cluster." }
          - exp_labels: { severity: critical, instance: d }
            exp_annotations: { summary: "d keeps failing to back up the cluster." }
      - alertname: ColdlogBackupMissedOffsets
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: b, topic: late }
            exp_annotations: { summary: "Kafka deleted records of late before they were backed up." }
      - { alertname: ColdlogBackupMissedOffsets, eval_time: 90m, exp_alerts: [] }
