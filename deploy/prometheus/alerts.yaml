# Prometheus alerting rules for coldlog. docs/reference/monitoring.md says what to do about each alert.
groups:
  - name: coldlog
    rules:
      - alert: ColdlogUploadStalled
        expr: coldlog_oldest_upload_age_seconds > 300
        labels: { severity: warning }
        annotations:
          summary: An upload on {{ $labels.instance }} has run for over 5 minutes, not counting waits for a rate limit.

      # This alerts on growth instead of a threshold, because a follower that rolls at different offsets than its
      # leader is always one segment behind.
      - alert: ColdlogLagGrowing
        expr: min_over_time(coldlog_lag_bytes[30m]) > max_over_time(coldlog_lag_bytes[30m] offset 35m)
          and coldlog_lag_seconds > 1800
          and delta(coldlog_lag_bytes[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The unarchived segments of {{ $labels.topic }} on {{ $labels.instance }} keep growing.

      # The replica whose segments end where the archived ones do has the lowest age, but a topic's partitions have
      # different leaders. The highest age is therefore an upper bound.
      - alert: ColdlogRecordsAtRisk
        expr: max by (job, topic) (coldlog_at_risk_seconds{archived="true"}) > 24 * 3600
          unless on (topic) coldlog_backup_lag_seconds
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} has records that have existed only on the brokers for over a day."

      - alert: ColdlogCacheFailing
        expr: coldlog_cache_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its disk cache."

      - alert: ColdlogStoreDown
        expr: coldlog_store_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use store {{ $labels.store }}."

      - alert: ColdlogErrors
        expr: increase(coldlog_errors_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps failing in stage {{ $labels.stage }}."

      - alert: ColdlogQuotaExceeded
        expr: max by (job, topic) (coldlog_quota_used_bytes / coldlog_quota_bytes) > 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} is over its quota."

      - alert: ColdlogDiskFilling
        expr: coldlog_disk_full_in_seconds < 4 * 3600
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.log_dir }} on {{ $labels.instance }} will be full within 4 hours."

      - alert: ColdlogConfigRefused
        expr: coldlog_config_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejected its configuration file, and would fail to restart with it."

      - alert: ColdlogArchiveDamaged
        expr: coldlog_scrub_problems{kind!~"unchecked|plaintext|outdated"} > 0
        labels: { severity: critical }
        annotations:
          summary: The scrub on {{ $labels.instance }} has found problems of the kind {{ $labels.kind }}.

      - alert: ColdlogSidecarDown
        expr: up == 0 and on (job, instance) last_over_time(coldlog_build_info[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: ColdlogReplayRefusing
        expr: increase(coldlog_replay_refusals_total{cause=~"limit|gap"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing consumers, with the cause {{ $labels.cause }}."

      - alert: ColdlogBackupBehind
        expr: coldlog_backup_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The backup of {{ $labels.topic }} is over a minute behind.

      - alert: ColdlogBackupFailing
        expr: >
          max by (instance) (coldlog_backup_failing_partitions) > 0
          or max by (instance) (coldlog_backup_failing_tasks) > 0
          or max by (instance) (coldlog_backup_checkpoint_age_seconds) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps failing to back up the cluster."

      # A process that misses offsets at its start has no earlier sample, so `increase` would not see them.
      - alert: ColdlogBackupMissedOffsets
        expr: >
          coldlog_backup_missed_offsets_total > 0
          unless coldlog_backup_missed_offsets_total == coldlog_backup_missed_offsets_total offset 1h
        labels: { severity: critical }
        annotations:
          summary: Kafka deleted records of {{ $labels.topic }} before they were backed up.

      - alert: ColdlogMirrorFailing
        expr: coldlog_mirror_failing == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps failing to mirror {{ $labels.table }}."

      - alert: ColdlogMirrorLeavingOut
        expr: >
          sum by (instance, table) (increase(coldlog_mirror_errors_total{stage=~"decode|transform"}[15m])) > 0
          or sum by (instance, table) (increase(coldlog_mirror_skipped_offsets_total{cause!~"start|resume"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The mirror has skipped records that belong in {{ $labels.table }}.

      - alert: ColdlogMirrorSourceSilent
        expr: coldlog_mirror_source_silence_seconds > 600
        labels: { severity: warning }
        annotations:
          summary: Debezium has sent no change and no heartbeat for {{ $labels.table }} in 10 minutes.

      - alert: ColdlogMirrorCommitsSlow
        expr: histogram_quantile(0.99, rate(coldlog_mirror_commit_seconds_bucket[15m])) > 0.5
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: The commits of {{ $labels.instance }} take over 500 ms at p99.

      - alert: ColdlogMirrorMetadataLarge
        expr: coldlog_mirror_metadata_bytes > 10e6
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The metadata of {{ $labels.table }} is over 10 MB.
