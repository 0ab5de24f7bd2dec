image:
  repository: localhost/willis
  # Default: the chart's appVersion. Pods with GPUs add "-cuda" to it.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A bucket's URL, like s3://lab/willis, or a folder on one of extraVolumes. If empty, the store is on `volume`.
store: ""
# What studies may read. Their relative paths start at the first. Default: `volume`.
dataRoots: []

# Used only without `store`. It is mounted at /volume, and the store is /volume/store.
volume:
  # If empty, the chart makes a claim, which outlives the release.
  existingClaim: ""
  # Also that of an existing claim. ReadWriteOnce keeps all pods on one node.
  accessMode: ReadWriteOnce
  size: 100Gi
  storageClass: ""

s3:
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For workload identity, leave it
  # empty and annotate the service account.
  secret: ""
  region: ""
  # For a server other than Amazon's.
  endpoint: ""

serviceAccount:
  annotations: {}

# If false, bring a Secret named RELEASE-secret, with 16 or more random characters under the key
# `secret`. Do so where the chart is rendered without the cluster, as by Argo CD.
createSecret: true

coordinator:
  resources:
    requests: {cpu: 250m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# The one pool of workers, or the defaults of `pools`.
worker:
  replicas: 1
  # In each pod, which runs a worker for each. With 0 it runs one, on the CPU.
  gpus: 0
  # Workers fit their threads and memory to the limits.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  runtimeClassName: ""
  # The size of the cache, of which cases take up to nine tenths and GPU kernels the rest.
  cacheGi: 50
  # A volume's source, like {hostPath: {path: /scratch/willis}}. Default: an emptyDir.
  cacheVolume: {}
  # /dev/shm, through which NCCL joins the GPUs of a pod. It counts as the pod's memory.
  sharedMemory: 2Gi

# By name. Each key that a pool has replaces that of `worker`.
#   a100: {replicas: 2, gpus: 4, nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
pools: {}

# For the coordinator and the workers, in Kubernetes's own form.
env: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# For gRPC.
service:
  type: ClusterIP
  annotations: {}

# Workers take calls only from each other.
networkPolicy:
  enabled: true
  # The peers, besides Willis's own pods, that may call the coordinator. If empty, all may.
  clients: []
  # Those that may call the HTTP port: Prometheus, and any proxy of the dashboard. If empty, all pods may.
  monitors: []

# For gRPC. The controller has to pass TLS through, and routes by the name `willis`, which
# clients send whatever their URL is.
ingress:
  enabled: false
  className: ""
  annotations:
    nginx.ingress.kubernetes.io/ssl-passthrough: "true"

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
# The alerts of files/alerts.yaml. Needs the Prometheus Operator too.
prometheusRule:
  enabled: false
  labels: {}
# files/grafana.json, in a ConfigMap with the label that Grafana's sidecar looks for.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

http:
  # Whether /metrics, which needs no token, names each run in training and gives its curves.
  metricsByRun: false
  # Set it if a proxy with TLS stands before the dashboard. Otherwise only `kubectl port-forward` reaches that.
  behindTls: false

job:
  # A study's text: --set-file job.study=STUDY.toml. The chart is then no service but one Job, with
  # worker.replicas pods, which ends with that study.
  study: ""
  # Kueue's LocalQueue.
  queue: ""
