# Made from deploy/prometheus/alerts.yml by `make k8s/overlays/production/alerts.yaml`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: meanvc
spec:
  groups:
    - name: meanvc
      rules:
        - alert: MeanvcDown
          expr: absent(up{job="meanvc"} == 1)
          for: 1m
          labels: { severity: critical }
          annotations: { summary: No replica answers. }

        - alert: MeanvcReplicaDown
          expr: up{job="meanvc"} == 0
          for: 5m
          labels: { severity: warning }
          annotations: { summary: A replica does not answer. }

        - alert: MeanvcStoreDown
          expr: meanvc_store_up == 0
          for: 1m
          labels: { severity: critical }
          annotations: { summary: A replica cannot store voices. }

        - alert: MeanvcStoreLost
          expr: increase(meanvc_store_losses_total[1h]) > 0
          labels: { severity: critical }
          annotations: { summary: The voice store came back empty. }

        - alert: MeanvcKeysStale
          expr: meanvc_keys_stale == 1
          for: 2m
          labels: { severity: warning }
          annotations: { summary: "The tenants file cannot be read, so old keys are in use." }

        - alert: MeanvcErrors
          expr: sum by (code) (rate(meanvc_errors_total{code=~"internal|unavailable"}[2m])) > 0
          for: 5m
          labels: { severity: critical }
          annotations: { summary: Requests keep failing through no fault of the clients. }

        - alert: MeanvcSlow
          expr: histogram_quantile(0.99, rate(meanvc_chunk_latency_seconds_bucket[2m])) > 0.04
          for: 5m
          labels: { severity: warning }
          annotations: { summary: Over 1% of live audio spends more than 40 ms in a replica. }

        - alert: MeanvcGaps
          expr: rate(meanvc_gaps_total[2m]) > 0.05
          for: 5m
          labels: { severity: warning }
          annotations: { summary: A replica sends silence more than 3 times a minute. }

        - alert: MeanvcNearCapacity
          expr: sum(meanvc_load_streams) / sum(meanvc_capacity_streams) > 0.85
          for: 10m
          labels: { severity: warning }
          annotations: { summary: Streams take over 85% of the capacity. }

        - alert: MeanvcRefusing
          expr: sum by (reason) (rate(meanvc_refusals_total{reason=~"full|busy"}[2m])) > 0
          for: 3m
          labels: { severity: critical }
          annotations: { summary: Streams or uploads keep being refused for want of room. }

        - alert: MeanvcWorkerRestarts
          expr: increase(meanvc_worker_restarts_total[15m]) > 2.5
          labels: { severity: warning }
          annotations: { summary: A replica has replaced 3 or more workers in 15 minutes. }
