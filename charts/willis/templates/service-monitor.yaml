{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{ merge (include "willis.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "willis.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics}
{{- end }}
