# promlake's own health. An agent must scrape its /metrics.
groups:
  # Rules never wait for samples of the lag, so these fire when no sender gets through.
  - name: promlake-heartbeat
    interval: 30s
    rules:
      - alert: Watchdog
        expr: vector(1)
        labels:
          severity: none
        annotations:
          summary: Rules run and alerts are delivered.
          description: This alert always fires. Route it to a service that pages when it stops arriving.

      - alert: PromlakeSendersLagging
        expr: promlake_sender_lag_seconds > 120
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Samples are {{ $value | humanizeDuration }} overdue at {{ $labels.instance }}."
          description: Their alerts cannot change until they catch up, or for rule_max_hold. The log names them.

      # When no sender gets through, the lag above does not arrive either.
      - alert: PromlakeSendersSilent
        expr: |
          count(last_over_time(promlake_sender_lag_seconds[1h]))
          unless count(last_over_time(promlake_sender_lag_seconds[3m]))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: promlake's own metrics have stopped arriving.
          description: If the senders cannot reach it, their alerts cannot change until they do, or for rule_max_hold.

  - name: promlake-health
    interval: 1m
    rules:
      - alert: PromlakeNearSeriesLimit
        expr: promlake_active_series_limit_ratio > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of {{ $labels.limit }}."
          description: At the limit new series are refused and lost. That server's console names the metric or job on its Cardinality page.

      - alert: PromlakeNearSizeLimit
        expr: promlake_storage_bytes / (promlake_storage_limit_bytes > 0) > 0.9
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of retention_size."
          description: At the limit the oldest hours are deleted, whatever the retention.

      - alert: PromlakeDiskFillingUp
        expr: promlake_storage_full_in_seconds < 7 * 86400
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full in {{ $value | humanizeDuration }}."
          description: Retention will not stop it in time. Grow the disk, or set a lower retention or retention_size.

      # The trend also catches what the forecast cannot know: other programs' files, and uploads that are stuck.
      - alert: PromlakeDiskAlmostFull
        expr: |
          promlake_storage_full_in_seconds < 86400
          or predict_linear(promlake_storage_room_bytes[3h], 6 * 3600) <= 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within a day."
          description: Writes are then refused. Grow the disk, or set a lower retention or retention_size.

      - alert: PromlakeStorageTaskFailing
        expr: increase(promlake_background_task_failures_total[10m]) > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.task }} task keeps failing on {{ $labels.instance }}."
          description: Its log has the reason. Check that the disk has space.

      - alert: PromlakeCompactionBehind
        expr: promlake_compaction_backlog_rows > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanize }} rows wait for compaction on {{ $labels.instance }}."
          description: Reads slow down as they pile up. It needs more CPU, or fewer samples.

      - alert: PromlakeDamagedFiles
        expr: promlake_storage_damaged_files > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} files are damaged on {{ $labels.instance }}."
          description: Queries over their hours are incomplete. Run `promlake check`.

      - alert: PromlakeRefusingSamples
        expr: sum without (reason) (rate(promlake_ingest_refused_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanize }} samples a second, and they are lost."
          description: The label `reason` of promlake_ingest_refused_total says why, and the log's "Not stored" lines name a series.

      - alert: PromlakeWritesFailing
        expr: |
          sum without (outcome) (rate(promlake_ingest_requests_total{outcome=~"retry_later|failed"}[5m]))
          / sum without (outcome) (rate(promlake_ingest_requests_total[5m]))
          > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} asks senders to retry {{ $value | humanizePercentage }} of writes."
          description: It is overloaded, or cannot write to its disk.

      - alert: PromlakeRefusingReads
        expr: |
          sum without (kind, outcome) (rate(promlake_reads_total{outcome=~"overloaded|timeout|failed"}[5m]))
          / sum without (kind, outcome) (rate(promlake_reads_total[5m]))
          > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of reads on {{ $labels.instance }} fail or time out."
          description: The console lists the most expensive reads and who sent them.

      - alert: PromlakeRuleFailing
        expr: increase(promlake_rule_evaluation_failures_total[5m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A rule in {{ $labels.rule_group }} fails on {{ $labels.instance }}."
          description: /api/v1/rules has the error.

      - alert: PromlakeRulesTooSlow
        expr: increase(promlake_rule_group_missed_intervals_total[10m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rule_group }} takes longer than its interval on {{ $labels.instance }}."
          description: Lengthen the interval, or split the group.

      - alert: PromlakeNotificationsFailing
        expr: rate(promlake_notifications_errors_total[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot send alerts to {{ $labels.alertmanager }}."
          description: Its log has the reason.

      - alert: PromlakeReloadFailed
        expr: promlake_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} still runs its old settings and rules, and would not start again."
          description: Run `promlake check-config` to see the mistake.
