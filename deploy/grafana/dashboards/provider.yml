apiVersion: 1
providers:
  - name: meanvc
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
