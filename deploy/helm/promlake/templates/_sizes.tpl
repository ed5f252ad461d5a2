{{/* These formulas go through the figures under "Sizing" in docs/deploy.md. */}}

{{- define "promlake.seriesPerStorer" -}}
{{ div (int64 .Values.series) (include "promlake.shards" .) }}
{{- end }}

{{- define "promlake.seconds" -}}
{{- $units := dict "s" 1 "m" 60 "h" 3600 "d" 86400 "w" 604800 "y" 31536000 -}}
{{ mul (regexFind "[0-9]+" .) (get $units (regexFind "[a-z]" .)) }}
{{- end }}

{{/* Takes cores and GiB, and rounds them up. */}}
{{- define "promlake.resources" -}}
{{- $memory := printf "%dGi" (last . | ceil | int) -}}
requests:
  cpu: {{ first . | ceil | int | quote }}
  memory: {{ $memory }}
limits:
  memory: {{ $memory }}
{{- end }}

{{- define "promlake.storerResources" -}}
{{- $millions := divf (include "promlake.seriesPerStorer" .) 1e6 -}}
{{- with .Values.resources }}{{ toYaml . }}
{{- else }}{{ include "promlake.resources" (list (mulf $millions 0.4 | addf 0.9) (mulf $millions 0.93 | addf 0.9)) }}
{{- end }}
{{- end }}

{{- define "promlake.queryResources" -}}
{{- $gib := divf .Values.series 2.5e6 | addf 2 -}}
{{- with .Values.cluster.queryResources }}{{ toYaml . }}
{{- else }}{{ include "promlake.resources" (list (divf $gib 2) $gib) }}
{{- end }}
{{- end }}

{{/* Two days of every writer's index. */}}
{{- define "promlake.queryIndexMiB" -}}
{{ div (mul .Values.series (include "promlake.copies" .) 2 4096) 75000000 | max 128 }}
{{- end }}

{{/* 1.7 bytes a sample include the index, and a quarter more for compaction and growth.
With a bucket, the disk holds the cache, and a day's samples in case the bucket is away. */}}
{{- define "promlake.neededGiB" -}}
{{- $kept := ternary "1d" (.Values.retention | default "30d" | toString) (ne .Values.bucket.url "") -}}
{{- $scrapes := divf (include "promlake.seconds" $kept) (include "promlake.seconds" .Values.scrapeInterval) -}}
{{- $bytes := mulf (include "promlake.seriesPerStorer" .) $scrapes 1.7 | addf 3e9 -}}
{{- $cacheGiB := ternary .Values.bucket.cacheGiB 0 (ne .Values.bucket.url "") -}}
{{ divf $bytes 1073741824 | ceil | add $cacheGiB | max 10 }}
{{- end }}

{{/* Of a Kubernetes quantity. */}}
{{- define "promlake.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 -}}
{{- $units = merge $units (dict "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624) -}}
{{ mul (regexFind "[0-9]+" .) (get $units (regexFind "[A-Za-z]+" .)) }}
{{- end }}

{{/* Takes the root and a claim's name. Kubernetes refuses to shrink a claim. */}}
{{- define "promlake.claimSize" -}}
{{- $root := first . -}}
{{- $size := $root.Values.volume.size | default (print (include "promlake.neededGiB" $root) "Gi") -}}
{{- $claim := lookup "v1" "PersistentVolumeClaim" $root.Release.Namespace (last .) -}}
{{- $present := dig "spec" "resources" "requests" "storage" "0" $claim -}}
{{ ternary $present $size (gt (include "promlake.bytes" $present | int64) (include "promlake.bytes" $size | int64)) }}
{{- end }}
