# Scraped targets, and Kubernetes's API servers, scheduler and etcd, which a large fleet can overload.
groups:
  - name: control-plane
    interval: 1m
    rules:
      - alert: TargetDown
        expr: up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} has not answered for 5 minutes."
          description: No alert that needs its metrics can fire. The scraper's list of targets shows the error.

      - alert: ApiServerDown
        expr: max by (cluster) (up{job="apiserver"}) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No API server answers the scraper.
          description: Check etcd, without which their /metrics takes longer than a scrape may, and then their processes.

      - alert: ApiServerErrors
        expr: |
          sum by (cluster) (rate(apiserver_request_total{code=~"5.."}[5m]))
          / sum by (cluster) (rate(apiserver_request_total[5m]))
          > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The API servers fail {{ $value | humanizePercentage }} of requests."
          description: Check admission webhooks, aggregated APIs and etcd.

      - alert: ApiServerThrottling
        expr: |
          sum by (cluster) (rate(apiserver_request_total{code="429"}[5m]))
          / sum by (cluster) (rate(apiserver_request_total[5m]))
          > 0.02
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The API servers turn away {{ $value | humanizePercentage }} of requests with 429."
          description: Look for a burst of joining nodes, or a client that lists or watches too much.

      - alert: ApiServerSlow
        expr: |
          histogram_quantile(0.99, sum by (cluster, le) (
            rate(apiserver_request_duration_seconds_bucket{
              verb=~"GET|POST|PUT|PATCH|APPLY|DELETE", subresource=~"|status|binding|scale"
            }[5m])
          )) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of requests for single objects take over {{ $value | humanizeDuration }}."
          description: Check the API servers' memory and etcd's disk latency.

      - alert: ApiServerWatchOverload
        expr: |
          (sum by (cluster) (rate(apiserver_watch_events_total[5m])) > 1000)
          / sum by (cluster) (rate(apiserver_watch_events_total[30m] offset 1h))
          > 4
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The API servers send {{ printf "%.1f" $value }} times as many WATCH events as an hour ago.'
          description: When every node watches something that changes with every node, the load is quadratic.

      - alert: ApiServerWatchersSurge
        expr: |
          (sum by (cluster, resource) (apiserver_longrunning_requests{verb="WATCH"}) > 500)
          / sum by (cluster, resource) (avg_over_time(apiserver_longrunning_requests{verb="WATCH"}[30m] offset 1h))
          > 2.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.resource }} have {{ printf "%.1f" $value }} times as many watchers as an hour ago.'
          description: Look for a new DaemonSet that talks to the API servers.

      # Pods that wait for free GPUs are in the queue `unschedulable`, which is normal in a full fleet.
      - alert: SchedulerBacklog
        expr: sum by (cluster) (scheduler_pending_pods{queue=~"active|backoff"}) > 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} pods wait for the scheduler to look at them."
          description: Look for a flood of pods, a slow extender or plugin, or bindings that fail.

      # Many clusters list etcd as a target that can never be reached, so it must have answered lately.
      - alert: EtcdDown
        expr: |
          max by (cluster, job) (up) == 0
          and on (cluster, job) present_over_time(etcd_server_has_leader[1d])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No member of etcd answers the scraper.
          description: Without etcd no pod can be created or scheduled.

      - alert: EtcdNoLeader
        expr: max by (cluster, job, instance) (etcd_server_has_leader) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "etcd at {{ $labels.instance }} has no leader."
          description: It cannot reach a majority of the members, and refuses writes.

      - alert: EtcdLeaderFlapping
        expr: max by (cluster, job) (increase(etcd_server_leader_changes_seen_total[15m])) > 3.5
        labels:
          severity: warning
        annotations:
          summary: 'etcd has changed its leader {{ printf "%.0f" $value }} times in 15 minutes.'
          description: Writes stall at each election. Check the members' disks, processors and network.

      - alert: EtcdNearQuota
        expr: max by (cluster, job, instance) (etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes) > 0.8
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "etcd at {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its quota."
          description: At the quota it refuses writes. Compact and defragment it, or raise --quota-backend-bytes.

      - alert: EtcdSlowFsync
        expr: |
          histogram_quantile(0.99, sum by (cluster, job, instance, le) (
            rate(etcd_disk_wal_fsync_duration_seconds_bucket[5m])
          )) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of etcd's fsyncs at {{ $labels.instance }} take over {{ $value | humanizeDuration }}."
          description: Every write to Kubernetes waits for one. Give etcd a fast disk of its own.
