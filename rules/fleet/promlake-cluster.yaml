# The health of writers and query nodes that share a bucket. Without one, these metrics do not exist.
groups:
  - name: promlake-cluster
    interval: 1m
    rules:
      - alert: PromlakeBucketFailing
        expr: avg_over_time(promlake_object_store_up[5m]) < 0.5
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket."
          description: Queries over history fail, and sealed hours pile up on a writer's disk. Its log has the reason.

      - alert: PromlakeBucketRefusesObjects
        expr: increase(promlake_object_store_refused_objects_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The bucket refuses {{ $labels.instance }} an object."
          description: It is archived, immutable or leased. The failed query or the log names it, and the cause.

      - alert: PromlakeUploadsStuck
        expr: min_over_time(promlake_upload_backlog_bytes[30m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B that the bucket lacks."
          description: They would be lost with its disk.

      - alert: PromlakeWriterIdLost
        expr: promlake_writer_id_lost == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has given up its name in the bucket, and takes no writes."
          description: Its log says why. Usually two servers have the same writer_id.

      # The query nodes' metrics must go to two writers, so that they outlive the one that is down.
      - alert: PromlakeWriterDown
        expr: promlake_writer_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach the writer {{ $labels.writer }}."
          description: Unless it has an HA partner, queries lack its recent samples.
