{{- define "promlake.name" -}}
{{ .Release.Name }}{{ if not (contains "promlake" .Release.Name) }}-promlake{{ end }}
{{- end }}

{{/* The component that has the volumes, and the name of its StatefulSet. */}}
{{- define "promlake.storer" -}}
{{ ternary "writer" "server" .Values.cluster.enabled }}
{{- end }}

{{- define "promlake.storerName" -}}
{{ include "promlake.name" . }}{{ if .Values.cluster.enabled }}-writer{{ end }}
{{- end }}

{{- define "promlake.storerCount" -}}
{{ ternary (int .Values.cluster.writers) 1 .Values.cluster.enabled }}
{{- end }}

{{/* How many writers store each series, and into how many parts the series are divided. */}}
{{- define "promlake.copies" -}}
{{ ternary 2 1 .Values.cluster.paired }}
{{- end }}

{{- define "promlake.shards" -}}
{{ div (include "promlake.storerCount" .) (include "promlake.copies" .) | max 1 }}
{{- end }}

{{- define "promlake.secretName" -}}
{{ .Values.auth.existingSecret | default (print (include "promlake.name" .) "-tokens") }}
{{- end }}

{{- define "promlake.stackNamespace" -}}
{{ .Values.stack.namespace | default .Release.Namespace }}
{{- end }}

{{/* The one that the bucket's credentials are for. */}}
{{- define "promlake.bucketUrl" -}}
{{ .Values.bucket.url | default .Values.backup.url }}
{{- end }}

{{- define "promlake.url" -}}
http://{{ include "promlake.name" . }}.{{ .Release.Namespace }}.svc:9201
{{- end }}

{{/* Takes the root and an ordinal. */}}
{{- define "promlake.writerUrl" -}}
{{- $name := include "promlake.storerName" (first .) -}}
http://{{ $name }}-{{ last . }}.{{ $name }}.{{ (first .).Release.Namespace }}.svc:9201
{{- end }}

{{/* On everything, Ray's pods included, whose `name` label is KubeRay's. */}}
{{- define "promlake.releaseLabels" -}}
app.kubernetes.io/part-of: promlake
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "promlake.labels" -}}
app.kubernetes.io/name: promlake
{{ include "promlake.releaseLabels" . }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "promlake.componentLabels" -}}
{{ include "promlake.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The variable that holds Grafana's token. */}}
{{- define "promlake.tokenVariable" -}}
{{ include "promlake.name" . | upper | replace "-" "_" }}_TOKEN
{{- end }}
