image:
  # Required: where you pushed the image of deploy/Dockerfile.
  # A bucket or a backup needs --build-arg EXTRAS=object-store, and Ray EXTRAS=ray.
  repository: ""
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []

# Required: the active series that you send, counting an HA pair of senders once. Prometheus shows them as
# prometheus_tsdb_head_series. Cores, memory and disk follow from this value and the next two.
series: 0
scrapeInterval: 30s
# Such as 90d; 0 keeps everything. A value shorter than the last deletes at once.
# Unset, a volume keeps what it remembers, a new one keeps 30 days, and the disk is sized for 30 days.
retention: ""

# Where people reach the Service, for links in alerts. By default, its name within the cluster.
externalUrl: ""

# Any other setting of docs/settings.md, for every server.
settings:
  # The label that the Prometheus Operator gives each replica. "" stores all replicas.
  ha_replica_label: prometheus_replica

# Of the single server, or of each writer.
volume:
  # In place of the computed size, such as 500Gi. `helm upgrade` grows volumes if their class allows it,
  # and never shrinks or removes them. A volume that Kubernetes makes by itself, after `kubectl scale` or in
  # place of a deleted one, has only 10Gi.
  size: ""
  storageClass: ""
# In place of the computed ones. The server sizes itself from limits.memory.
resources: {}

rules:
  fleet: true  # The shipped alerts.
  # Your rule files or PrometheusRule manifests: --set-file rules.files.team=team.yaml
  # A mistake in one stops the server from starting, so run `promlake check-config` on them first.
  files: {}

alertmanager:
  # By default, the stack's. If that has several replicas, list each.
  urls: []

auth:
  # The chart makes the Secret NAME-tokens, with agents.token to write, grafana.token to read, and admin.token
  # for people. Argo CD and `helm template` would make new tokens each time, so with those name your own here.
  # It holds an auth.yaml (docs/access.md) and its files: agents.token and grafana.token, for a cluster also
  # cluster.token, and for Ray ray.token. Copy it to the stack's namespace if that is another.
  existingSecret: ""

# Secrets to mount at /etc/promlake-secrets/NAME, for settings such as alertmanager_token_file.
extraSecrets: []

bucket:
  # s3://, gs:// or az://. Two releases must not share a prefix.
  url: ""
  # Such as region or endpoint. Azure needs account_name.
  options: {}
  # Workload identity: an AWS role's ARN, an Azure identity's client ID, or a Google service account's address.
  # Let it trust the ServiceAccount NAME. Leave it empty for EKS Pod Identity, or for a direct grant on GKE.
  identity: ""
  # Or else a Secret of variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""
  cacheGiB: 20  # On each server's disk.

# For a single server without bucket.url. It uses bucket.options, and bucket.identity or bucket.secret.
backup:
  url: ""  # s3://, gs:// or az://.
  schedule: "17 */6 * * *"
  keep: 7
  # In place of the server, a Job fills an empty volume from the newest backup. Unset this once it is complete.
  restore: false

# Writers and query nodes in place of the single server: see docs/cluster.md. It needs a bucket.
cluster:
  enabled: false
  # Before lowering it, retire the last writer.
  writers: 2
  # Writers 0 and 1 are an HA pair, then 2 and 3, and so on. Each sender must write to both of a pair.
  paired: false
  queryNodes: 2
  queryResources: {}  # In place of the computed ones.

# Workers for the cluster's large queries: see docs/ray.md. It needs the KubeRay operator.
# After a change of image, delete Ray's pods, so that they start again with the query nodes' release.
ray:
  enabled: false
  workers: 2
  coresPerWorker: 8

# Your kube-prometheus-stack, which scrapes promlake through a ServiceMonitor.
stack:
  enabled: true
  release: kube-prometheus-stack  # Its Prometheus ignores a ServiceMonitor that names another release.
  namespace: ""  # By default, this release's.

# The data source and dashboards, as ConfigMaps in the stack's namespace, for Grafana's sidecar.
grafana:
  enabled: true

# Admits this namespace and the stack's.
networkPolicy:
  enabled: true
  # Further peers, as in a NetworkPolicy's `from`: an ingress controller, or senders elsewhere.
  from: []

# For every pod.
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
