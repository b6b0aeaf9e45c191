auth_enabled: false

analytics:
  reporting_enabled: false

server:
  http_listen_port: 3100
  grpc_server_max_recv_msg_size: 16777216
  grpc_server_max_send_msg_size: 16777216

common:
  path_prefix: /loki
  instance_addr: 127.0.0.1
  replication_factor: 1
  ring:
    kvstore:
      store: inmemory
  storage:
    filesystem:
      chunks_directory: /loki/chunks
      rules_directory: /loki/rules

schema_config:
  configs:
    - {from: "2024-01-01", store: tsdb, object_store: filesystem, schema: v13, index: {prefix: index_, period: 24h}}

compactor:
  retention_enabled: true
  delete_request_store: filesystem

querier:
  query_ingesters_within: 0s  # Always, since a replay puts old lines there.

limits_config:
  # One stream for each node of each job. By default there would be one for each process.
  # The rank and the rest are structured metadata, which a query filters after the selector.
  otlp_config:
    resource_attributes:
      ignore_defaults: true
      attributes_config:
        - action: index_label
          attributes: [service.name, job.id, host.name]
  max_global_streams_per_user: 50000
  ingestion_rate_mb: 64
  ingestion_burst_size_mb: 128
  per_stream_rate_limit: 16MB
  per_stream_rate_limit_burst: 64MB
  # Room for rankscope's largest record, such as an exit with its traceback and last lines.
  max_line_size: 512KB
  max_line_size_truncate: true
  max_structured_metadata_size: 1MB
  max_structured_metadata_entries_count: 1024
  # A replay may come a week late, and behind newer lines of the same stream.
  reject_old_samples_max_age: 168h
  shard_streams:
    time_sharding_enabled: true
  retention_period: 720h
