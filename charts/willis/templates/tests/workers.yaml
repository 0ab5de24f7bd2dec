{{- if not .Values.job.study }}
# A worker joins only once it has opened its device, and read what the coordinator wrote to the store.
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels:
    {{- include "willis.selector" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "willis.pod" . | nindent 2 }}
  restartPolicy: Never
  initContainers:
    {{- include "willis.tokenContainer" (list . "viewer") | nindent 4 }}
  containers:
    - name: test
      {{- include "willis.container" (list . "") | nindent 6 }}
      {{- include "willis.smallResources" . | nindent 6 }}
      command:
        - sh
        - -c
        - |
          for _ in $(seq 120); do
            status=$(willis status --json) && joined=$(echo "$status" | grep -cE '"device": "(cpu|cuda)"')
            [ -n "$status" ] && [ "$joined" -ge "$WORKERS" ] && exec willis status
            sleep 1
          done
          echo "${joined:-0} of $WORKERS workers have joined"
          exit 1
      env:
        {{- include "willis.clientVariables" . | nindent 8 }}
        - {name: WORKERS, value: {{ include "willis.workerCount" . | quote }}}
      volumeMounts:
        - {name: token, mountPath: /token, readOnly: true}
  volumes:
    - {name: token, emptyDir: {medium: Memory}}
{{- end }}
