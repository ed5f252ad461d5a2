{{- $name := include "promlake.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "promlake.labels" . | nindent 4 }}
spec:
  selector: {{- include "promlake.componentLabels" (list . (ternary "query" "server" .Values.cluster.enabled)) | nindent 4 }}
  ports:
    - {name: http, port: 9201, targetPort: http}
{{- if .Values.cluster.enabled }}
---
# Gives each writer a name. Send to those, not to the Service.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-writer
  labels: {{- include "promlake.componentLabels" (list . "writer") | nindent 4 }}
spec:
  clusterIP: None
  # A writer that is starting says so with a 503, whereas a missing name would be cached.
  publishNotReadyAddresses: true
  selector: {{- include "promlake.componentLabels" (list . "writer") | nindent 4 }}
  ports:
    - {name: http, port: 9201, targetPort: http}
{{- end }}
---
# Lists every server, for whatever scrapes /metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels: {{- include "promlake.componentLabels" (list . "metrics") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "promlake.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 9201, targetPort: http}
