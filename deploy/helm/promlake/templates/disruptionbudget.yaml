{{- range ternary (list "writer" "query") (list "server") .Values.cluster.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "promlake.name" $ }}-{{ . }}
  labels: {{- include "promlake.componentLabels" (list $ .) | nindent 4 }}
spec:
  # Also for the single server: senders retry while it moves, and 0 would block every drain of its node.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "promlake.componentLabels" (list $ .) | nindent 6 }}
{{- end }}
