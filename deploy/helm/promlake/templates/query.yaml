{{- if .Values.cluster.enabled }}
{{- $component := list . "query" }}
{{- /* Well above the cache's size: past it, the pod is evicted. */}}
{{- $disk := printf "%dGi" (add .Values.bucket.cacheGiB 10) }}
{{- $resources := include "promlake.queryResources" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "promlake.name" . }}-query
  labels: {{- include "promlake.componentLabels" $component | nindent 4 }}
spec:
  replicas: {{ int .Values.cluster.queryNodes }}
  selector:
    matchLabels: {{- include "promlake.componentLabels" $component | nindent 6 }}
  template:
    metadata: {{- include "promlake.serverMetadata" (append $component (include "promlake.querySettings" .)) | nindent 6 }}
    spec:
      {{- include "promlake.podSpec" . | nindent 6 }}
      {{- include "promlake.spread" $component | nindent 6 }}
      shareProcessNamespace: {{ .Values.ray.enabled }}
      containers:
        - name: promlake
          args: [serve, --config, /etc/promlake/query.yaml]
          # promlake closes its port on SIGTERM, so the Service must first stop sending to it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{- merge $resources (dict "requests" (dict "ephemeral-storage" $disk)) | toYaml | nindent 12 }}
          {{- include "promlake.serverContainer" . | nindent 10 }}
        {{- if .Values.ray.enabled }}
            - {name: ray-sockets, mountPath: /tmp/ray}
            - {name: ray-objects, mountPath: /dev/shm}
          {{- include "promlake.rayVariables" . | nindent 10 }}
        # A query node must be a node of the Ray cluster. This makes its pod one, which runs no tasks.
        - name: ray
          {{- include "promlake.container" . | nindent 10 }}
          {{- include "promlake.rayVariables" . | nindent 10 }}
          # In a loop, since a container that has ended would take the pod out of its Service while Ray is down.
          command:
            - sh
            - -c
            - while true; do
              ray start --block --address {{ include "promlake.rayAddress" . }} --num-cpus 0 --object-store-memory 1000000000;
              sleep 5; done
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: ray-sockets, mountPath: /tmp/ray}
            - {name: ray-objects, mountPath: /dev/shm}
        {{- end }}
      volumes:
        {{- include "promlake.serverVolumes" . | nindent 8 }}
        - name: data
          emptyDir: {sizeLimit: {{ $disk }}}
        {{- if .Values.ray.enabled }}
        - name: ray-sockets
          emptyDir: {}
        - name: ray-objects
          emptyDir: {medium: Memory}
        {{- end }}
{{- end }}
