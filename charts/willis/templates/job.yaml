{{- if .Values.job.study }}
{{- $pool := (include "willis.pools" . | fromJson).default }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "willis.labels" . | nindent 4 }}
    {{- with .Values.job.queue }}
    kueue.x-k8s.io/queue-name: {{ quote . }}
    {{- end }}
spec:
  {{- if .Values.job.queue }}
  suspend: true
  {{- end }}
  # One Job for all pods, so that a queue admits them together.
  completionMode: Indexed
  completions: {{ $pool.replicas }}
  parallelism: {{ $pool.replicas }}
  # Either way that the first pod ends, Kubernetes stops the others and frees their GPUs.
  successPolicy:
    rules: [{succeededIndexes: "0"}]
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      - {action: FailJob, onExitCodes: {containerName: coordinator, operator: In, values: [1, 2]}}
  backoffLimit: {{ mul $pool.replicas 10 }}
  template:
    metadata:
      labels: {{ merge (include "willis.selector" (list . "worker") | fromYaml) .Values.podLabels | toJson }}
      annotations:
        {{- merge (dict "willis/study" .Values.job.study) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      initContainers:
        {{- include "willis.tokenContainer" (list . "worker") | nindent 8 }}
        {{- include "willis.workerContainer" (list . $pool) | nindent 8 }}
          # A sidecar: it is restarted if it fails, and stopped when the coordinator ends.
          restartPolicy: Always
      containers:
        - name: coordinator
          {{- include "willis.container" (list . "") | nindent 10 }}
          command:
            - sh
            - -c
            - |
              [ "$JOB_COMPLETION_INDEX" = 0 ] && exec willis "$@"
              trap 'exit 130' TERM
              sleep 2147483647 & wait
            - sh
          args:
            - job
            - /study/study.toml
            - --listen=0.0.0.0:7457
            - {{ print "--store=" (include "willis.store" .) | include "willis.literal" }}
            {{- with include "willis.dataRoots" . | fromJsonArray }}
            - {{ print "--base=" (first .) | include "willis.literal" }}
            {{- end }}
          {{- include "willis.storageEnvironment" . | nindent 10 }}
            {{- include "willis.secretVariable" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7457}
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: study, mountPath: /study}
            - {name: tmp, mountPath: /tmp}
            {{- include "willis.storageMounts" . | indent 12 }}
      {{- include "willis.workerPod" (list . $pool) | nindent 6 }}
        - {name: tmp, emptyDir: {}}
        - name: study
          downwardAPI:
            items:
              - {path: study.toml, fieldRef: {fieldPath: "metadata.annotations['willis/study']"}}
{{- end }}
