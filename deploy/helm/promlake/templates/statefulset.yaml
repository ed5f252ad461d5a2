{{- $name := include "promlake.storerName" . }}
{{- $component := list . (include "promlake.storer" .) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "promlake.componentLabels" $component | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ ternary 0 (include "promlake.storerCount" .) .Values.backup.restore }}
  # Otherwise a pod that cannot start would also hold up the upgrade that mends it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "promlake.componentLabels" $component | nindent 6 }}
  template:
    metadata: {{- include "promlake.serverMetadata" (append $component (include "promlake.storerSettings" .)) | nindent 6 }}
    spec:
      {{- include "promlake.podSpec" . | nindent 6 }}
      {{- include "promlake.spread" $component | nindent 6 }}
      containers:
        - name: promlake
          args: [serve, --config, /etc/promlake/$(POD_NAME).yaml]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          resources: {{- include "promlake.storerResources" . | nindent 12 }}
          {{- include "promlake.serverContainer" . | nindent 10 }}
      volumes: {{- include "promlake.serverVolumes" . | nindent 8 }}
  # Kubernetes allows no change here, so this only names the claims. Their size is set below.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec: {{- include "promlake.claimSpec" (list . "10Gi") | nindent 8 }}
{{- range $ordinal := until (include "promlake.storerCount" . | int) }}
{{- $claim := printf "data-%s-%d" $name $ordinal }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels: {{- include "promlake.componentLabels" $component | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec: {{- include "promlake.claimSpec" (list $ (include "promlake.claimSize" (list $ $claim))) | nindent 2 }}
{{- end }}

{{- define "promlake.claimSpec" -}}
accessModes: [ReadWriteOnce]
resources:
  requests: {storage: {{ last . | quote }}}
{{- with (first .).Values.volume.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
