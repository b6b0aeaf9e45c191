apiVersion: 1

providers:
  - name: rankscope
    type: file
    options:
      path: /etc/grafana/dashboards
