apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: meanvc
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: meanvc }
  endpoints:
    - { port: http, path: /metrics, interval: 15s }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: meanvc
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: meanvc }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: { name: meanvc_stream_utilisation } # from k8s/prometheus-adapter.yaml
        target: { type: AverageValue, averageValue: 600m }
  behavior:
    scaleDown: # slowly, since each pod that goes makes its callers reconnect
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
