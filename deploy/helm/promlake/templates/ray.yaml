{{- if .Values.ray.enabled }}
{{- $cores := int .Values.ray.coresPerWorker }}
# KubeRay's own probes need wget and Ray's dashboard, which the image lacks, so the pods have others.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "promlake.name" . }}-ray
  labels: {{- include "promlake.labels" . | nindent 4 }}
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false"}
    template:
      metadata:
        labels: {{- include "promlake.releaseLabels" . | nindent 10 }}
        annotations: {{ toJson .Values.podAnnotations }}
      spec:
        {{- include "promlake.podSpec" . | nindent 8 }}
        containers:
          - {{ include "promlake.rayContainer" (list . 6379) | indent 12 | trim }}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources: {{- include "promlake.resources" (list 1 4) | nindent 14 }}
  workerGroupSpecs:
    - groupName: workers
      replicas: {{ int .Values.ray.workers }}
      minReplicas: 0
      maxReplicas: {{ int .Values.ray.workers }}
      rayStartParams: {num-cpus: {{ quote $cores }}, node-manager-port: "6380", object-store-memory: "1000000000"}
      template:
        metadata:
          labels:
            {{- include "promlake.releaseLabels" . | nindent 12 }}
            {{- include "promlake.identityLabel" . | nindent 12 }}
          annotations: {{ toJson .Values.podAnnotations }}
        spec:
          {{- include "promlake.podSpec" . | nindent 10 }}
          containers:
            - {{ include "promlake.rayContainer" (list . 6380) | indent 14 | trim }}
              {{- include "promlake.bucketKeys" . | nindent 14 }}
              resources:
                requests: {cpu: {{ quote $cores }}, memory: {{ mul $cores 2 }}Gi, ephemeral-storage: {{ mul $cores 2 | add 4 }}Gi}
                limits: {memory: {{ mul $cores 2 }}Gi}
              volumeMounts:
                - {name: auth, mountPath: /etc/promlake-auth, readOnly: true}
          volumes:
            # Tasks read recent data from the writers.
            - name: auth
              secret:
                secretName: {{ include "promlake.secretName" . | quote }}
                items:
                  - {key: cluster.token, path: cluster.token}
{{- end }}

{{- /* Takes the root and the port to probe. */}}
{{- define "promlake.rayContainer" -}}
name: ray
{{ include "promlake.container" (first .) }}
{{ include "promlake.rayVariables" (first .) }}
readinessProbe:
  tcpSocket: {port: {{ last . }}}
livenessProbe:
  tcpSocket: {port: {{ last . }}}
  initialDelaySeconds: 60
{{- end }}
