{{- if .Values.createSecret }}
{{- $name := print .Release.Name "-secret" }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "willis.labels" . | nindent 4 }}
  {{- if not .Values.job.study }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
# `helm template` cannot look the earlier secret up. Applying its output must not void all tokens.
immutable: true
data:
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
