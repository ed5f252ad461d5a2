{{- if not .Values.auth.existingSecret }}
{{- $name := include "promlake.secretName" . }}
{{- $present := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict }}
{{- $tokens := dict }}
{{- range list "agents.token" "grafana.token" "admin.token" "cluster.token" "ray.token" }}
{{- $_ := set $tokens . (get $present . | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "promlake.labels" . | nindent 4 }}
  annotations:
    # Senders drop what is refused with 401, so the tokens outlive the release, as the volumes do.
    helm.sh/resource-policy: keep
data:
  {{- toYaml $tokens | nindent 2 }}
  auth.yaml: {{ include "promlake.clients" . | b64enc }}
{{- if ne (include "promlake.stackNamespace" .) .Release.Namespace }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ include "promlake.stackNamespace" . | quote }}
  labels: {{- include "promlake.labels" . | nindent 4 }}
data: {{- pick $tokens "agents.token" "grafana.token" | toYaml | nindent 2 }}
{{- end }}
{{- end }}

{{- define "promlake.clients" -}}
clients:
  - {name: agents, token_file: agents.token, scopes: [write]}
  - {name: grafana, token_file: grafana.token, scopes: [read]}
  - {name: admin, token_file: admin.token, scopes: [read, sql, write, admin]}
  - {name: query-nodes, token_file: cluster.token, scopes: [cluster]}
{{ end }}
