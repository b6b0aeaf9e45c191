# docker compose up -d
# export OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318
# Grafana: http://localhost:3000. Jaeger: http://localhost:16686. See docs/backends.md.
name: rankscope

x-service: &service
  restart: unless-stopped
  logging:
    driver: local

x-health: &health
  interval: 5s
  timeout: 3s
  retries: 30

services:
  # New volumes belong to root, and the Collector and Jaeger run as user 10001.
  volumes:
    image: prom/prometheus:v3.13.1  # For its chown. It is pulled anyway.
    user: "0"
    entrypoint: [chown, "10001:10001", /collector, /jaeger]
    volumes: ["collector:/collector", "jaeger:/jaeger"]

  # No health check: the image has no shell or client, and its binary has no probe.
  collector:
    <<: *service
    image: otel/opentelemetry-collector-contrib:0.159.0
    command: [--config=/etc/otelcol/collector.yaml]
    mem_limit: 2g
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes:
      - ./collector-config/collector.yaml:/etc/otelcol/collector.yaml:ro
      - collector:/var/lib/otelcol
    depends_on:
      volumes: {condition: service_completed_successfully}

  jaeger:
    <<: *service
    image: jaegertracing/jaeger:2.19.0  # Grafana calls an API that releases after 2.20 drop.
    command: [--config=/etc/jaeger/jaeger.yaml]
    ports: ["127.0.0.1:16686:16686"]
    volumes:
      - ./collector-config/jaeger.yaml:/etc/jaeger/jaeger.yaml:ro
      - jaeger:/var/lib/jaeger
    depends_on:
      volumes: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.1
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./collector-config/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./collector-config/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  loki:
    <<: *service
    image: grafana/loki:3.7.6
    command: [-config.file=/etc/loki/loki.yaml]
    volumes:
      - ./collector-config/loki.yaml:/etc/loki/loki.yaml:ro
      - loki:/loki
    healthcheck:
      <<: *health
      test: [CMD, /usr/bin/loki, -health]

  grafana:
    <<: *service
    image: grafana/grafana:13.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      # No login, as the port is open to this machine alone. Explore needs the Editor role.
      # Grafana warns that anonymous editors are deprecated, so check this when you upgrade it.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/job.json
    volumes:
      - ./collector-config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./collector-config/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  collector:
  grafana:
  jaeger:
  loki:
  prometheus:
