{{/* The file of settings of each pod that has a volume. */}}
{{- define "promlake.storerSettings" -}}
{{- $common := include "promlake.commonSettings" . -}}
{{- if .Values.cluster.enabled }}
{{- range $ordinal := until (int .Values.cluster.writers) }}
{{- $name := printf "%s-%d" (include "promlake.storerName" $) $ordinal }}
{{ $name }}.yaml: |
  {{- $common | nindent 2 }}
  {{- include "promlake.retentionSetting" $ | nindent 2 }}
  writer_id: {{ $name }}
  advertise_url: {{ include "promlake.writerUrl" (list $ $ordinal) }}
  {{- if $.Values.cluster.paired }}
  writer_group: pair-{{ div $ordinal 2 }}
  {{- end }}
{{- end }}
{{- else }}
{{ include "promlake.name" . }}-0.yaml: |
  {{- $common | nindent 2 }}
  {{- include "promlake.retentionSetting" . | nindent 2 }}
  {{- include "promlake.ruleSettings" . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "promlake.querySettings" -}}
{{ include "promlake.commonSettings" . }}
{{ include "promlake.ruleSettings" . }}
role: query
{{- if not (or .Values.cluster.queryResources (hasKey .Values.settings "index_cache_size")) }}
index_cache_size: {{ include "promlake.queryIndexMiB" . }}MiB
{{- end }}
{{- if .Values.ray.enabled }}
ray_address: {{ include "promlake.rayAddress" . }}
{{- end }}
{{- end }}

{{- define "promlake.commonSettings" -}}
auth_file: /etc/promlake-auth/auth.yaml
external_url: {{ .Values.externalUrl | default (include "promlake.url" .) | quote }}
{{- if .Values.cluster.enabled }}
writer_token_file: /etc/promlake-auth/cluster.token
{{- end }}
{{- with .Values.bucket }}
{{- if .url }}
object_store: {{ quote .url }}
object_store_options: {{ toJson .options }}
object_cache_size: {{ int .cacheGiB }}GiB
{{- if and (hasPrefix "gs:" .url) (not .secret) (not (hasKey $.Values.settings "object_store_instance_credentials")) }}
# GKE gives a pod its identity through the metadata service.
object_store_instance_credentials: true
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{ $name }}: {{ ternary nil $value (eq (toString $value) "") | toJson }}
{{- end }}
{{- end }}

{{- define "promlake.retentionSetting" -}}
retention: {{ toString .Values.retention }}
{{- end }}

{{- define "promlake.ruleSettings" -}}
fleet_rules: {{ .Values.rules.fleet }}
{{- if .Values.rules.files }}
rules: [/etc/promlake-rules/*.yaml]
{{- end }}
{{- if .Values.alertmanager.urls }}
alertmanager_url: {{ toJson .Values.alertmanager.urls }}
{{- else if .Values.stack.enabled }}
alertmanager_url: ["http://alertmanager-operated.{{ include "promlake.stackNamespace" . }}.svc:9093"]
{{- end }}
{{- end }}
