{{- /* Mistakes that values.schema.json cannot explain. All are reported at once. */}}
{{- $v := .Values }}
{{- $bucket := $v.bucket }}
{{- $url := include "promlake.bucketUrl" . }}
{{- $isAzure := hasPrefix "az:" $url }}
{{- $mistakes := dict
  "image.repository is required: push the image of deploy/Dockerfile, and name it"
    (not $v.image.repository)
  "series is required: give the number of active series, from which the sizes follow"
    (not (int64 $v.series))
  "more than 20 million series for one server would pass max_active_series_per_job: raise cluster.writers, or that setting"
    (and (gt (include "promlake.seriesPerStorer" . | int64) 20000000) (not (hasKey $v.settings "max_active_series_per_job")))
  "retention must be a number and one of h, d, w and y, such as 90d, or else 0"
    (not (regexMatch "^([1-9][0-9]*[hdwy]|0|)$" (toString $v.retention)))
  "retention 0 keeps everything, so no disk size follows from it: set volume.size or bucket.url"
    (and (eq (toString $v.retention) "0") (not $v.volume.size) (not $bucket.url))
  "cluster.enabled needs bucket.url"
    (and $v.cluster.enabled (not $bucket.url))
  "cluster.paired needs cluster.enabled, and an even number of cluster.writers"
    (and $v.cluster.paired (mod (include "promlake.storerCount" .) 2))
  "ray.enabled needs cluster.enabled"
    (and $v.ray.enabled (not $v.cluster.enabled))
  "bucket.identity and bucket.secret need bucket.url or backup.url"
    (and (or $bucket.identity $bucket.secret) (not $url))
  "backup.url would lack the history in bucket.url: protect that with the store's versioning or replication"
    (and $v.backup.url $bucket.url)
  "backup.restore needs backup.url"
    (and $v.backup.restore (not $v.backup.url))
  "set bucket.identity or bucket.secret, not both"
    (and $bucket.identity $bucket.secret)
  "for az://, set bucket.identity and bucket.options.account_name, or else bucket.secret"
    (and $isAzure (not $bucket.secret) (not (and $bucket.identity $bucket.options.account_name)))
  "alerts would go nowhere: set alertmanager.urls, or turn off rules.fleet"
    (and $v.rules.fleet (not $v.stack.enabled) (not $v.alertmanager.urls))
  "alertmanager.urls would put a password in a ConfigMap: use extraSecrets and settings.alertmanager_password_file"
    (regexMatch "://[^/\"]*:[^/\"]*@" (toJson $v.alertmanager.urls))
  "the release's name is too long for the names of its pods: use at most 30 characters"
    (gt (len .Release.Name) 30)
}}

{{- $identities := dict "s3" "^arn:aws[a-z-]*:iam::[0-9]+:role/." "az" "^[0-9a-fA-F-]{36}$" "gs" "@.*\\.gserviceaccount\\.com$" }}
{{- $_ := set $mistakes
  "bucket.identity must be a role's ARN for s3://, a client ID for az://, or a service account's address for gs://"
  (and $bucket.identity (not (regexMatch (get $identities (trunc 2 $url)) $bucket.identity))) }}

{{- range keys $bucket.options }}
{{- $_ = set $mistakes (printf "bucket.options.%s would put a secret in a ConfigMap: use bucket.secret" .)
  (regexMatch "(?i)(secret|_key|token)$" .) }}
{{- end }}

{{- $own := dict "retention" "retention" "external_url" "externalUrl" "auth_file" "auth" "writer_token_file" "auth"
  "rules" "rules.files" "fleet_rules" "rules.fleet" "alertmanager_url" "alertmanager.urls" "ray_address" "ray"
  "object_store" "bucket.url" "object_store_options" "bucket.options" "object_cache_size" "bucket.cacheGiB"
  "role" "cluster" "writer_id" "cluster" "advertise_url" "cluster" "writer_group" "cluster.paired"
  "data_dir" "volume" "listen" "the Service" "tls_cert_file" "an ingress or a mesh" }}
{{- range keys $v.settings }}
{{- $_ = set $mistakes (printf "settings.%s is the chart's to set: use %s" . (get $own .)) (hasKey $own .) }}
{{- $_ = set $mistakes (printf "settings.%s is not a setting: see docs/settings.md" .)
  (not (contains (printf "- **`%s`**" .) ($.Files.Get "files/settings.md"))) }}
{{- end }}

{{- with and $v.auth.existingSecret (lookup "v1" "Secret" .Release.Namespace $v.auth.existingSecret) }}
{{- $present := .data | default dict }}
{{- range $key, $isNeeded := dict "auth.yaml" true "agents.token" $v.stack.enabled
  "grafana.token" (or $v.stack.enabled $v.grafana.enabled) "cluster.token" $v.cluster.enabled "ray.token" $v.ray.enabled }}
{{- $_ = set $mistakes (printf "the Secret %s lacks %s: see auth.existingSecret in values.yaml" $v.auth.existingSecret $key)
  (and $isNeeded (not (hasKey $present $key))) }}
{{- end }}
{{- end }}

{{- $found := list }}
{{- range $mistake, $isMade := $mistakes }}
{{- if $isMade }}{{ $found = append $found $mistake }}{{ end }}
{{- end }}
{{- with $found }}{{ fail (print "\n- " (join "\n- " .)) }}{{ end }}
