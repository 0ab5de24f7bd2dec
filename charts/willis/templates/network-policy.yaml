{{- if .Values.networkPolicy.enabled }}
{{- $workers := include "willis.selector" (list . "worker") | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
  labels:
    {{- include "willis.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    # On every port, because the ring and NCCL choose their own.
    - from:
        - podSelector:
            matchLabels: {{ toJson $workers }}
{{- if not .Values.job.study }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-coordinator
  labels:
    {{- include "willis.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "willis.coordinatorSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7457}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: willis}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 7459}]
      from: {{ .Values.networkPolicy.monitors | default (list (dict "namespaceSelector" dict)) | toJson }}
{{- end }}
{{- end }}
