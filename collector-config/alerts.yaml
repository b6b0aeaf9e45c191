# Generated from grafana/alerts.py by `make dashboards`.
groups:
- name: rankscope
  rules:
  - alert: RankSilent
    expr: max by (job_id, job_rank, host_name) ((last_over_time(rankscope_worker_up[15m]) == 1 unless
      last_over_time(rankscope_worker_up[2m])) or last_over_time(rankscope_worker_silence_seconds[30s])
      > 120)
    labels:
      severity: critical
    annotations:
      summary: Rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{ $labels.host_name }} has
        been silent for two minutes.
  - alert: JobHung
    expr: max by (job_id, job_rank, host_name) (last_over_time(rankscope_worker_hung[30s]) == 1) or on
      (job_id) max by (job_id) (last_over_time(rankscope_job_hung[30s]) == 1)
    labels:
      severity: critical
    annotations:
      summary: Job {{ $labels.job_id }} makes no progress.{{ if $labels.job_rank }} It waits for rank
        {{ $labels.job_rank }} on {{ $labels.host_name }}.{{ end }}
  - alert: RestartLoop
    expr: max by (job_id) (max_over_time(rankscope_job_attempt[1h])) - min by (job_id) (min_over_time(rankscope_job_attempt[1h]))
      >= 3
    labels:
      severity: critical
    annotations:
      summary: Job {{ $labels.job_id }} has restarted {{ $value }} times in an hour.
  - alert: NonFiniteMetric
    expr: count by (job_id, metric_name) (increase(rankscope_metric_nonfinite_total[10m]) > 0 or (rankscope_metric_nonfinite_total
      unless rankscope_metric_nonfinite_total offset 10m))
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.metric_name }} of job {{ $labels.job_id }} is NaN or infinite on {{ $value
        }} ranks.'
  - alert: Straggler
    expr: max by (job_id, job_rank, host_name) (last_over_time(rankscope_worker_straggling[30s]) == 1)
    labels:
      severity: warning
    annotations:
      summary: Rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{ $labels.host_name }} keeps
        the others waiting.
  - alert: TelemetryDropped
    expr: sum by (job_id, signal, reason) (increase(rankscope_dropped_total[10m]) > 0 or (rankscope_dropped_total
      unless rankscope_dropped_total offset 10m))
    labels:
      severity: warning
    annotations:
      summary: 'Job {{ $labels.job_id }} is dropping {{ $labels.signal }}: {{ $labels.reason }}.'
