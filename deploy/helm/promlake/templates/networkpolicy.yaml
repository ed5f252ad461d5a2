{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "promlake.name" . }}
  labels: {{- include "promlake.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "promlake.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 9201
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ list .Release.Namespace (include "promlake.stackNamespace" .) | uniq | toJson }}
        {{- with .Values.networkPolicy.from }}{{ toYaml . | nindent 8 }}{{ end }}
    # Ray uses many ports.
    - from:
        - podSelector:
            matchLabels: {{- include "promlake.releaseLabels" . | nindent 14 }}
{{- end }}
