# Opens the OTLP ports to other hosts, behind a token:
#   OTLP_TOKEN=... docker compose -f docker-compose.yml -f collector-config/compose.cluster.yml up -d
services:
  collector:
    command: [--config=/etc/otelcol/collector.yaml, --config=/etc/otelcol/token.yaml]
    environment:
      OTLP_TOKEN: ${OTLP_TOKEN:?set OTLP_TOKEN to a long random string}
    ports: !override ["4317:4317", "4318:4318"]
    volumes:
      - ./collector-config/collector-token.yaml:/etc/otelcol/token.yaml:ro
