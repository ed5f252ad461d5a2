{{/* What the specs of all pods share. It meets the `restricted` level. */}}
{{- define "promlake.podSpec" -}}
serviceAccountName: {{ include "promlake.name" . }}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 60
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise every start would first visit every file of the history.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "promlake.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
# The root filesystem stays writable: numba reads a cache only from a folder that it can write to.
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "promlake.bucketKeys" -}}
{{- with .Values.bucket.secret -}}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "promlake.identityLabel" -}}
{{- if and .Values.bucket.identity (hasPrefix "az:" (include "promlake.bucketUrl" .)) -}}
azure.workload.identity/use: "true"
{{- end }}
{{- end }}

{{/* Takes the root, a component and its settings. A change of settings or rules restarts the pods. */}}
{{- define "promlake.serverMetadata" -}}
{{- $root := index . 0 -}}
{{- $rules := ternary dict $root.Values.rules.files (eq (index . 1) "writer") -}}
labels:
  {{- include "promlake.componentLabels" (slice . 0 2) | nindent 2 }}
  {{- include "promlake.identityLabel" $root | nindent 2 }}
annotations:
  checksum/settings: {{ list (index . 2) $rules $root.Values.bucket.identity | toJson | sha256sum }}
  {{- with $root.Values.podAnnotations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "promlake.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "promlake.componentLabels" . | nindent 8 }}
{{- end }}

{{/* It ends with the mounts, so that the caller can add some. */}}
{{- define "promlake.serverContainer" -}}
{{ include "promlake.container" . }}
{{ if .Values.bucket.url }}{{ include "promlake.bucketKeys" . }}{{ end }}
ports:
  - {name: http, containerPort: 9201}
livenessProbe:
  httpGet: {path: /-/healthy, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /-/ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 10
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: settings, mountPath: /etc/promlake, readOnly: true}
  - {name: rules, mountPath: /etc/promlake-rules, readOnly: true}
  - {name: auth, mountPath: /etc/promlake-auth, readOnly: true}
  {{- range $number, $name := .Values.extraSecrets }}
  - {name: secret-{{ $number }}, mountPath: "/etc/promlake-secrets/{{ $name }}", readOnly: true}
  {{- end }}
{{- end }}

{{- define "promlake.serverVolumes" -}}
- name: settings
  configMap: {name: {{ include "promlake.name" . }}-settings}
- name: rules
  configMap: {name: {{ include "promlake.name" . }}-rules}
- name: auth
  secret: {secretName: {{ include "promlake.secretName" . | quote }}}
{{- range $number, $name := .Values.extraSecrets }}
- name: secret-{{ $number }}
  secret: {secretName: {{ quote $name }}}
{{- end }}
{{- end }}

{{- define "promlake.rayAddress" -}}
{{ include "promlake.name" . }}-ray-head-svc:6379
{{- end }}

{{/* Whoever could reach Ray's ports without the token could run code with the bucket's credentials. */}}
{{- define "promlake.rayVariables" -}}
env:
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: RAY_AUTH_MODE, value: token}
  - name: RAY_AUTH_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "promlake.secretName" . | quote }}, key: ray.token}
{{- end }}
