{{- if not .Values.job.study }}
{{- range $name, $pool := include "willis.pools" . | fromJson }}
{{- $selector := set (include "willis.selector" (list $ "worker") | fromYaml) "willis/pool" $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-worker-{{ $name }}
  labels: {{ toJson $selector }}
spec:
  replicas: {{ $pool.replicas }}
  # New pods need the old ones' GPUs, and cannot share a gang with another build.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge dict $selector $.Values.podLabels | toJson }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      initContainers:
        {{- include "willis.tokenContainer" (list $ "worker") | nindent 8 }}
      containers:
        {{- include "willis.workerContainer" (list $ $pool) | nindent 8 }}
      {{- include "willis.workerPod" (list $ $pool) | nindent 6 }}
{{- end }}
{{- end }}
