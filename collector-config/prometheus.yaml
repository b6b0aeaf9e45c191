global:
  evaluation_interval: 15s

rule_files: [alerts.yaml]

otlp:
  # These become labels of every series. The other resource attributes are on `target_info`.
  promote_resource_attributes:
    - host.name
    - job.attempt
    - job.id
    - job.rank
    - job.role
    - rankscope.process.kind

storage:
  tsdb:
    # How late a journal can be replayed. Loki's limit is the same.
    out_of_order_time_window: 7d
    retention:
      time: 30d
  exemplars:
    max_exemplars: 1000000
