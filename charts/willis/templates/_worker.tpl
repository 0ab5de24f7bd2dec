{{/* A pod of workers, in a pool or in a Job. */}}

{{/* By name, each with all of its keys. */}}
{{- define "willis.pools" -}}
{{- $pools := dict }}
{{- range $name, $own := .Values.pools | default (dict "default" dict) }}
  {{- $pool := deepCopy $.Values.worker }}
  {{- range $key, $value := $own }}
    {{- $_ := set $pool $key $value }}
  {{- end }}
  {{- if $pool.gpus }}
    {{- $taint := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
    {{- $_ := set $pool "tolerations" (append $pool.tolerations $taint) }}
    {{- $_ := set $pool "resources" (merge (dict "limits" (dict "nvidia.com/gpu" $pool.gpus)) $pool.resources) }}
  {{- end }}
  {{- $_ := set $pools $name $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{- define "willis.workerCount" -}}
{{- $count := 0 }}
{{- range include "willis.pools" . | fromJson }}
  {{- $count = add $count (mul .replicas (max .gpus 1)) }}
{{- end }}
{{- $count }}
{{- end }}

{{/* (context, pool) */}}
{{- define "willis.workerContainer" -}}
{{- $ := first . }}
{{- $pool := last . -}}
- name: worker
  {{- include "willis.container" (list $ (ternary "" "-cuda" (empty $pool.gpus))) | nindent 2 }}
  args:
    - worker
    - --device={{ ternary "cpu" "cuda" (empty $pool.gpus) }}
    - --cache-gb={{ mulf $pool.cacheGi 0.9 }}
    {{- if gt (int $pool.gpus) 1 }}
    - --processes={{ $pool.gpus }}
    {{- end }}
  {{- include "willis.storageEnvironment" $ | nindent 2 }}
    {{- include "willis.clientVariables" $ | nindent 4 }}
    - {name: TMPDIR, value: /cache}
    - {name: XDG_CACHE_HOME, value: /cache}
    # CUDA's driver keeps what it compiles there.
    - {name: HOME, value: /cache}
  resources: {{ toJson $pool.resources }}
  volumeMounts:
    - {name: token, mountPath: /token, readOnly: true}
    - {name: cache, mountPath: /cache}
    - {name: shared-memory, mountPath: /dev/shm}
    {{- include "willis.storageMounts" $ | indent 4 }}
{{- end }}

{{/* (context, pool): all but the containers. Ends within `volumes`. */}}
{{- define "willis.workerPod" -}}
{{- $ := first . }}
{{- $pool := last . -}}
{{ include "willis.pod" $ }}
serviceAccountName: {{ $.Release.Name }}-storage
nodeSelector: {{ toJson $pool.nodeSelector }}
tolerations: {{ toJson $pool.tolerations }}
{{- range $key, $name := pick $pool "priorityClassName" "runtimeClassName" }}
{{- if $name }}
{{ $key }}: {{ quote $name }}
{{- end }}
{{- end }}
{{- if include "willis.isOnOneNode" $ }}
{{ include "willis.sameNode" (list $ (list "worker" "coordinator")) }}
{{- end }}
volumes:
  - {name: token, emptyDir: {medium: Memory}}
  - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
  {{- $emptyDir := dict "emptyDir" (dict "sizeLimit" (printf "%dGi" (int $pool.cacheGi))) }}
  - {{ merge (dict "name" "cache") ($pool.cacheVolume | default $emptyDir) | toJson }}
  {{- include "willis.storageVolumes" $ | indent 2 }}
{{- end }}
