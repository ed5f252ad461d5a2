{{- $annotations := dict "s3" "eks.amazonaws.com/role-arn" "az" "azure.workload.identity/client-id" "gs" "iam.gke.io/gcp-service-account" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "promlake.name" . }}
  labels: {{- include "promlake.labels" . | nindent 4 }}
  {{- with .Values.bucket.identity }}
  annotations:
    {{ get $annotations (substr 0 2 (include "promlake.bucketUrl" $)) }}: {{ quote . }}
  {{- end }}
# The clouds mount tokens of their own, and promlake never calls the API server.
automountServiceAccountToken: false
