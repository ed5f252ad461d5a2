{{- if .Values.stack.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "promlake.name" . }}
  labels:
    {{- include "promlake.labels" . | nindent 4 }}
    release: {{ quote .Values.stack.release }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "promlake.componentLabels" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ include "promlake.secretName" . | quote }}, key: grafana.token}
{{- end }}
