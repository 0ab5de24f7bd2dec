apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinator
  labels:
    {{- include "willis.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if .Values.job.study }}
  # The coordinator shares its pod with a worker, which may be restarting.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "willis.coordinatorSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7457, targetPort: grpc}
{{- if not .Values.job.study }}
---
# Apart, so that a load balancer for gRPC does not publish it.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels:
    {{- include "willis.selector" (list . "metrics") | nindent 4 }}
spec:
  selector:
    {{- include "willis.coordinatorSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 7459, targetPort: http}
{{- end }}
