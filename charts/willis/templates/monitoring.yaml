{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  labels: {{ merge (include "willis.labels" . | fromYaml) .Values.prometheusRule.labels | toJson }}
spec: {{ .Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-grafana
  labels: {{ merge (include "willis.labels" . | fromYaml) .Values.grafanaDashboard.labels | toJson }}
data:
  willis.json: {{ .Files.Get "files/grafana.json" | toJson }}
{{- end }}
