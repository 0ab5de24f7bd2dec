# For `promtool test rules`.
rule_files: [../../charts/willis/files/alerts.yaml]
tests:
  - name: a cluster at work, with an old failure, raises nothing
    interval: 1m
    input_series:
      - {series: willis_open_runs, values: 3x60}
      - {series: 'willis_runs{state="waiting"}', values: 1x60}
      - {series: 'willis_workers{state="training"}', values: 2x60}
      - {series: 'willis_workers{state="stalled"}', values: 0x60}
      - {series: 'willis_studies{state="failed"}', values: 1x60}
      - {series: willis_store_outage, values: 0x60}
      - {series: willis_mlflow_behind, values: 0x60}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[1h])", eval_time: 60m, exp_samples: []}
  - name: each trouble raises its alert
    interval: 1m
    input_series:
      - {series: willis_open_runs, values: 3x40}
      - {series: 'willis_runs{state="waiting"}', values: 3x40}
      - {series: 'willis_workers{state="training"}', values: 0x40}
      - {series: 'willis_workers{state="stalled"}', values: 1x40}
      - {series: 'willis_studies{state="failed"}', values: 1x20 2x19}
      - {series: willis_store_outage, values: 1x40}
      - {series: willis_mlflow_behind, values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="WillisStoreOutage"}', value: 1}
          - {labels: '{alertname="WillisRunsWaitInVain"}', value: 1}
          - {labels: '{alertname="WillisWorkerStalled"}', value: 1}
          - {labels: '{alertname="WillisStudyFailed"}', value: 1}
          - {labels: '{alertname="WillisMlflowBehind"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="WillisCoordinatorDown"}', value: 1}
