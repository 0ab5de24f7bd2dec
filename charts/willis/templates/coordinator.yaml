{{- if not .Values.job.study }}
{{- $selector := include "willis.coordinatorSelector" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-coordinator
  labels: {{ toJson $selector }}
spec:
  # Of two coordinators on one store, the older ends.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge dict $selector .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "willis.pod" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-storage
      nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
      {{- $tolerations := .Values.coordinator.tolerations }}
      {{- if and (include "willis.isOnOneNode" .) (int (include "willis.workerCount" .)) }}
      {{- /* It follows the workers, or it could tie the volume to a node without GPUs. */}}
      {{- include "willis.sameNode" (list . (list "worker")) | nindent 6 }}
      {{- range include "willis.pools" . | fromJson }}
      {{- $tolerations = concat $tolerations .tolerations | uniq }}
      {{- end }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      containers:
        - name: coordinator
          {{- include "willis.container" (list . "") | nindent 10 }}
          args:
            - coordinator
            - --listen=0.0.0.0:7457
            - --http=0.0.0.0:7459
            {{- if .Values.http.metricsByRun }}
            - --metrics-by-run
            {{- end }}
            {{- if .Values.http.behindTls }}
            - --http-behind-tls
            {{- end }}
            - {{ print "--store=" (include "willis.store" .) | include "willis.literal" }}
            {{- range include "willis.dataRoots" . | fromJsonArray }}
            - {{ print "--data-root=" . | include "willis.literal" }}
            {{- end }}
          {{- include "willis.storageEnvironment" . | nindent 10 }}
            {{- include "willis.secretVariable" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7457}
            - {name: http, containerPort: 7459}
          # It answers once it has read the store.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "willis.storageMounts" . | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "willis.storageVolumes" . | indent 8 }}
{{- end }}
