apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "promlake.name" . }}-settings
  labels: {{- include "promlake.labels" . | nindent 4 }}
data:
  {{- include "promlake.storerSettings" . | trim | nindent 2 }}
  {{- if .Values.cluster.enabled }}
  query.yaml: | {{- include "promlake.querySettings" . | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "promlake.name" . }}-rules
  labels: {{- include "promlake.labels" . | nindent 4 }}
{{- with .Values.rules.files }}
data:
  {{- range $name, $file := . }}
  {{ $name }}.yaml: {{ ternary $file (toYaml $file) (kindIs "string" $file) | toJson }}
  {{- end }}
{{- end }}
