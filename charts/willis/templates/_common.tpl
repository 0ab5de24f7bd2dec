{{/*
What all pods share. `willis submit --kubernetes` relies on the names RELEASE-coordinator and
RELEASE-secret. A template that takes a list has the chart's context first.
*/}}

{{- define "willis.labels" -}}
app.kubernetes.io/name: willis
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* (context, component) */}}
{{- define "willis.selector" -}}
{{ include "willis.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* In a Job, the coordinator is in the first pod. */}}
{{- define "willis.coordinatorSelector" -}}
{{- if .Values.job.study -}}
{{ include "willis.selector" (list . "worker") }}
batch.kubernetes.io/job-completion-index: "0"
{{- else -}}
{{ include "willis.selector" (list . "coordinator") }}
{{- end }}
{{- end }}

{{- define "willis.url" -}}
https://{{ .Release.Name }}-coordinator:7457
{{- end }}

{{/* An argument in which Kubernetes expands no $(NAME). */}}
{{- define "willis.literal" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{- define "willis.store" -}}
{{ .Values.store | default "/volume/store" }}
{{- end }}

{{- define "willis.dataRoots" -}}
{{ .Values.dataRoots | default (ternary (list "/volume") list (empty .Values.store)) | toJson }}
{{- end }}

{{/* (context, tag's suffix) */}}
{{- define "willis.image" -}}
{{- $ := first . -}}
{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}{{ last . }}
{{- end }}

{{/* (context, tag's suffix) */}}
{{- define "willis.container" -}}
image: {{ include "willis.image" . | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "willis.smallResources" -}}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {cpu: 500m, memory: 256Mi}
{{- end }}

{{- define "willis.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "willis.secretVariable" -}}
- name: WILLIS_SECRET
  valueFrom:
    secretKeyRef: {name: {{ .Release.Name }}-secret, key: secret}
{{- end }}

{{/*
(context, role): an init container that makes a token, since Helm cannot sign one. The containers
after it get that token, but not the secret.
*/}}
{{- define "willis.tokenContainer" -}}
{{- $ := first . -}}
- name: token
  {{- include "willis.container" (list $ "") | nindent 2 }}
  {{- include "willis.smallResources" $ | nindent 2 }}
  args: [token, create, --role={{ last . }}, --user={{ $.Release.Name }}, --out=/token/token]
  env:
    {{- include "willis.secretVariable" $ | nindent 4 }}
  volumeMounts:
    - {name: token, mountPath: /token}
{{- end }}

{{- define "willis.clientVariables" -}}
- {name: WILLIS_COORDINATOR, value: {{ include "willis.url" . | quote }}}
- {name: WILLIS_TOKEN_FILE, value: /token/token}
{{- end }}
