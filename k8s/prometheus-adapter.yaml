# Values for the prometheus-adapter Helm chart, which gives the autoscaler its metric.
rules:
  custom:
    - seriesQuery: meanvc_load_streams{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: ^meanvc_load_streams$, as: meanvc_stream_utilisation }
      metricsQuery: >-
        max by (<<.GroupBy>>) (meanvc_load_streams{<<.LabelMatchers>>}
        / meanvc_capacity_streams{<<.LabelMatchers>>})
