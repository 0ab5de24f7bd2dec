{{/* How the coordinator and the workers reach the store and the data. */}}

{{/* Ends within `env`, so that a container can add its own. */}}
{{- define "willis.storageEnvironment" -}}
{{- with .Values.s3.secret -}}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{ end -}}
env:
  {{- with .Values.s3.region }}
  - {name: AWS_REGION, value: {{ quote . }}}
  {{- end }}
  {{- with .Values.s3.endpoint }}
  - {name: AWS_ENDPOINT, value: {{ include "willis.literal" . }}}
  - {name: AWS_ALLOW_HTTP, value: {{ hasPrefix "http://" . | quote }}}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "willis.storageMounts" -}}
{{- if not .Values.store }}
- {name: volume, mountPath: /volume}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "willis.storageVolumes" -}}
{{- if not .Values.store }}
- name: volume
  persistentVolumeClaim:
    claimName: {{ .Values.volume.existingClaim | default (print .Release.Name "-volume") | quote }}
{{- end }}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "willis.isOnOneNode" -}}
{{ if and (not .Values.store) (eq .Values.volume.accessMode "ReadWriteOnce") }}true{{ end }}
{{- end }}

{{/* (context, components): beside a pod of those. The first of its own kind may go anywhere. */}}
{{- define "willis.sameNode" -}}
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "willis.labels" (first .) | nindent 12 }}
          matchExpressions:
            - {key: app.kubernetes.io/component, operator: In, values: {{ last . | toJson }}}
{{- end }}
