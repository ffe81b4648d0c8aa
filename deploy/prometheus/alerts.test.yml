# For `promtool test rules`. Each case lists every alert that fires.
rule_files: [alerts.yml]
tests:
  - name: a busy service with passing faults
    interval: 1m
    input_series:
      - { series: 'up{job="meanvc"}', values: 1x8 0 1x20 }
      - { series: 'up{job="other"}', values: 0x30 }
      - { series: meanvc_store_up, values: 1x8 0 1x20 }
      - { series: meanvc_keys_stale, values: 0x8 1 1 0x20 }
      - { series: 'meanvc_errors_total{code="internal"}', values: 0x8 5x20 }
      - { series: 'meanvc_errors_total{code="unauthorised"}', values: 0+100x30 }
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="0.04"}', values: 0+995x30 }
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="0.07"}', values: 0+1000x30 }
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: meanvc_gaps_total, values: 0+2x30 }
      - { series: 'meanvc_load_streams{instance="a"}', values: 60x30 }
      - { series: 'meanvc_load_streams{instance="b"}', values: 40x30 }
      - { series: 'meanvc_capacity_streams{instance="a"}', values: 60x30 }
      - { series: 'meanvc_capacity_streams{instance="b"}', values: 60x30 }
      - { series: 'meanvc_refusals_total{reason="full"}', values: 0x8 9x20 }
      - { series: 'meanvc_refusals_total{reason="draining"}', values: 0+9x30 }
      - { series: meanvc_worker_restarts_total, values: 0x15 2x15 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 28m
        exp_samples: []

  - name: no replica answers
    interval: 1m
    input_series:
      - { series: 'up{job="meanvc"}', values: 0x20 }
    promql_expr_test:
      - expr: &firing group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="MeanvcDown"}', value: 1 }]

  - name: the store comes back empty
    interval: 1m
    input_series:
      - { series: 'up{job="meanvc"}', values: 1x20 }
      - { series: meanvc_store_losses_total, values: 0x8 1x12 }
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: [{ labels: '{alertname="MeanvcStoreLost"}', value: 1 }]

  - name: no replica is found
    interval: 1m
    input_series:
      - { series: 'up{job="other"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="MeanvcDown"}', value: 1 }]

  - name: one replica of two is down
    interval: 1m
    input_series:
      - { series: 'up{job="meanvc",instance="a"}', values: 1x20 }
      - { series: 'up{job="meanvc",instance="b"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="MeanvcReplicaDown"}', value: 1 }]

  - name: the store is down
    interval: 1m
    input_series:
      - &up { series: 'up{job="meanvc"}', values: 1x20 }
      - { series: meanvc_store_up, values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{ labels: '{alertname="MeanvcStoreDown"}', value: 1 }]

  - name: the tenants file is broken
    interval: 1m
    input_series:
      - *up
      - { series: meanvc_keys_stale, values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="MeanvcKeysStale"}', value: 1 }]

  - name: requests fail
    interval: 1m
    input_series:
      - *up
      - { series: 'meanvc_errors_total{code="internal"}', values: 0+1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="MeanvcErrors"}', value: 1 }]

  - name: 2% of audio is slow
    interval: 1m
    input_series:
      - *up
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="0.04"}', values: 0+980x20 }
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="0.07"}', values: 0+1000x20 }
      - { series: 'meanvc_chunk_latency_seconds_bucket{le="+Inf"}', values: 0+1000x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="MeanvcSlow"}', value: 1 }]

  - name: 4 gaps a minute
    interval: 1m
    input_series:
      - *up
      - { series: meanvc_gaps_total, values: 0+4x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="MeanvcGaps"}', value: 1 }]

  - name: nearly full
    interval: 1m
    input_series:
      - *up
      - { series: meanvc_load_streams, values: 52x20 }
      - { series: meanvc_capacity_streams, values: 60x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: [{ labels: '{alertname="MeanvcNearCapacity"}', value: 1 }]

  - name: streams are refused
    interval: 1m
    input_series:
      - *up
      - { series: 'meanvc_refusals_total{reason="full"}', values: 0+1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{ labels: '{alertname="MeanvcRefusing"}', value: 1 }]

  - name: workers keep dying
    interval: 1m
    input_series:
      - *up
      - { series: meanvc_worker_restarts_total, values: 0x15 1 2 3x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{ labels: '{alertname="MeanvcWorkerRestarts"}', value: 1 }]
