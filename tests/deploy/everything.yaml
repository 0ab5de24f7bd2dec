# Values that reach every optional part of the service's templates.
image: {repository: localhost/lab/willis, tag: "1", pullSecrets: [registry]}
store: s3://lab/store
dataRoots: [/data, 's3://lab/a: "b" #$(WILLIS_SECRET)']
s3: {secret: keys, region: eu-west-1, endpoint: "http://127.0.0.1:9000"}
serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: role}
createSecret: false
worker:
  replicas: 3
  gpus: 4
  resources:
    limits: {memory: 64Gi}
pools:
  big:
    nodeSelector: {size: big}
    tolerations: [{key: lab, operator: Exists}]
    priorityClassName: low
    runtimeClassName: nvidia
    cacheVolume: {hostPath: {path: /scratch}}
  plain: {replicas: 0, gpus: 0}
env: [{name: WILLIS_LOG_FORMAT, value: json}]
extraVolumes: [{name: data, persistentVolumeClaim: {claimName: data, readOnly: true}}]
extraVolumeMounts: [{name: data, mountPath: /data, readOnly: true}]
podLabels: {team: stroke}
podAnnotations: {note: "a: b"}
service: {type: LoadBalancer}
networkPolicy:
  clients: [{ipBlock: {cidr: 10.0.0.0/8}}]
  monitors: [{namespaceSelector: {matchLabels: {name: monitoring}}}]
ingress: {enabled: true, className: nginx}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
grafanaDashboard: {enabled: true}
http: {metricsByRun: true, behindTls: true}
