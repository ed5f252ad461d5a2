{{- if .Values.grafana.enabled }}
{{- $name := include "promlake.name" . }}
{{- $file := .Files.Get "files/datasource.yaml" | fromYaml }}
{{- $source := first $file.datasources }}
{{- $_ := mergeOverwrite $source (dict "name" $name "uid" $name "url" (include "promlake.url" .)) }}
{{- $_ = mergeOverwrite $source.jsonData (dict "timeInterval" .Values.scrapeInterval "httpHeaderName1" "Authorization") }}
{{- /* Grafana fills it in from its environment: see NOTES.txt. */}}
{{- $_ = set $source "secureJsonData" (dict "httpHeaderValue1" (printf "Bearer $%s" (include "promlake.tokenVariable" .))) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-datasource
  namespace: {{ include "promlake.stackNamespace" . | quote }}
  labels:
    {{- include "promlake.labels" . | nindent 4 }}
    grafana_datasource: "1"
data:
  {{ $name }}.yaml: | {{- toYaml $file | nindent 4 }}
{{- range $path, $dashboard := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ include "promlake.stackNamespace" $ | quote }}
  labels:
    {{- include "promlake.labels" $ | nindent 4 }}
    grafana_dashboard: "1"
data:
  promlake-{{ base $path }}: | {{- toString $dashboard | trim | nindent 4 }}
{{- end }}
{{- end }}
