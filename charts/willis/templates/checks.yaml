{{- if not (regexMatch "^[a-z][a-z0-9-]{0,33}$" .Release.Name) }}
  {{- fail "the release's name starts those of Services and pods, so it needs a letter and up to 33 more of a-z, 0-9 and '-'" }}
{{- end }}
{{- if .Values.job.study }}
  {{- if .Values.pools }}
    {{- fail "a Job has one kind of pod; set worker instead of pools" }}
  {{- end }}
  {{- if not .Values.worker.replicas }}
    {{- fail "a Job needs worker.replicas of 1 or more" }}
  {{- end }}
  {{- if not (or .Values.store .Values.volume.existingClaim) }}
    {{- fail "a Job's results have to outlive it; set store or volume.existingClaim" }}
  {{- end }}
  {{- if or .Values.ingress.enabled .Values.serviceMonitor.enabled .Values.prometheusRule.enabled .Values.grafanaDashboard.enabled }}
    {{- fail "a Job has no API and no metrics, so it takes no ingress, serviceMonitor, prometheusRule or grafanaDashboard" }}
  {{- end }}
{{- else if .Values.job.queue }}
  {{- fail "job.queue needs a study: --set-file job.study=STUDY.toml" }}
{{- else if and .Values.store (not .Values.dataRoots) }}
  {{- fail "with a store, set dataRoots to the buckets or folders that studies may read" }}
{{- end }}
