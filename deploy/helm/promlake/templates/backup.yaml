{{- $backup := .Values.backup }}
{{- if $backup.restore }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "promlake.name" . }}-restore
  labels: {{- include "promlake.labels" . | nindent 4 }}
spec: {{- include "promlake.copyJob" (list . .Values.affinity (list "restore" $backup.url)) | nindent 2 }}
{{- else if $backup.url }}
{{- /* The volume can be on only one node at a time. */}}
{{- $server := dict "matchLabels" (include "promlake.componentLabels" (list . "server") | fromYaml) }}
{{- $beside := list (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $server) }}
{{- $affinity := dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $beside) }}
{{- $arguments := list "backup" $backup.url "--keep" (int $backup.keep | toString) }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "promlake.name" . }}-backup
  labels: {{- include "promlake.labels" . | nindent 4 }}
spec:
  schedule: {{ quote $backup.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec: {{- include "promlake.copyJob" (list . $affinity $arguments) | nindent 6 }}
{{- end }}

{{- /* Takes the root, an affinity and the arguments. */}}
{{- define "promlake.copyJob" -}}
{{- $root := first . -}}
{{- $values := set (deepCopy $root.Values) "affinity" (index . 1) -}}
backoffLimit: 2
template:
  metadata:
    # Not the servers' labels, or it would be scraped.
    labels:
      {{- include "promlake.releaseLabels" $root | nindent 6 }}
      {{- include "promlake.identityLabel" $root | nindent 6 }}
    annotations: {{ toJson $values.podAnnotations }}
  spec:
    restartPolicy: Never
    {{- include "promlake.podSpec" (dict "Values" $values "Release" $root.Release) | nindent 4 }}
    containers:
      - name: promlake
        args: {{ toJson (last .) }}
        {{- include "promlake.container" $root | nindent 8 }}
        {{- include "promlake.bucketKeys" $root | nindent 8 }}
        env:
          - {name: PROMLAKE_OBJECT_STORE_OPTIONS, value: {{ toJson $values.bucket.options | quote }}}
          {{- if and (hasPrefix "gs:" $values.backup.url) (not $values.bucket.secret) }}
          - {name: PROMLAKE_OBJECT_STORE_INSTANCE_CREDENTIALS, value: "true"}
          {{- end }}
        resources:
          requests: {cpu: 250m, memory: 512Mi}
        volumeMounts:
          - {name: data, mountPath: /data}
    volumes:
      - name: data
        persistentVolumeClaim: {claimName: data-{{ include "promlake.name" $root }}-0}
{{- end }}
