apiVersion: 1

# Dollar signs are doubled to keep Grafana from reading them as environment variables.
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s
      exemplarTraceIdDestinations:
        - {name: trace_id, datasourceUid: jaeger}

  - name: Loki
    uid: loki
    type: loki
    access: proxy
    url: http://loki:3100
    jsonData:
      derivedFields:
        - name: Trace
          matcherType: label
          matcherRegex: trace_id
          datasourceUid: jaeger
          url: $${__value.raw}

  - name: Jaeger
    uid: jaeger
    type: jaeger
    access: proxy
    url: http://jaeger:16686
    jsonData:
      tracesToLogsV2:
        datasourceUid: loki
        spanStartTimeShift: -5m
        spanEndTimeShift: 1h  # The span that announces a phase has no length of its own.
        tags:
          - {key: service.name, value: service_name}
        customQuery: true
        query: '{$${__tags}} | trace_id="$${__trace.traceId}"'
