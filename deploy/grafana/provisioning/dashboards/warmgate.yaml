apiVersion: 1
providers:
  - name: warmgate
    type: file
    options:
      path: /etc/grafana/dashboards
