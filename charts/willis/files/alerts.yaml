# Prometheus reads this file as it is; the chart wraps it in a PrometheusRule.
groups:
  - name: willis
    rules:
      - alert: WillisCoordinatorDown
        expr: absent(willis_open_runs)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No coordinator answers. Gangs train on, but no run starts or ends.
      - alert: WillisStoreOutage
        expr: willis_store_outage == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The store is out of reach, so nothing is saved.
      - alert: WillisRunsWaitInVain
        expr: >-
          sum without (state) (willis_runs{state="waiting"}) > 0
          unless sum without (state) (willis_workers{state=~"preparing|training|predicting|saving"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Runs wait, but no worker works. The dashboard's queue says why.
      - alert: WillisWorkerStalled
        expr: willis_workers{state="stalled"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker makes no progress, and needs a restart.
      - alert: WillisStudyFailed
        expr: willis_studies{state="failed"} > min_over_time(willis_studies{state="failed"}[30m])
        labels: {severity: warning}
        annotations:
          summary: A study has failed in the last half hour. `willis status` says why.
      - alert: WillisMlflowBehind
        expr: willis_mlflow_behind == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: MLflow cannot be brought up to date. The coordinator's log says why.
