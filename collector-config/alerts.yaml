# Generated from grafana/alerts.py by `make dashboards`.
groups:
- name: rankscope
  rules:
  - alert: RankSilent
    expr: max by (job_id, job_rank, host_name) ((last_over_time(rankscope_worker_up[15m]) == 1 unless
      last_over_time(rankscope_worker_up[2m])) or last_over_time(rankscope_worker_silence_seconds[45s])
      > 120)
    labels:
      severity: critical
    annotations:
      summary: Rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{ $labels.host_name }} has
        been silent for two minutes.
  - alert: JobHung
    expr: max by (job_id, job_rank, host_name) (last_over_time(rankscope_worker_hung[45s]) == 1) or on
      (job_id) max by (job_id) (last_over_time(rankscope_job_hung[45s]) == 1)
    labels:
      severity: critical
    annotations:
      summary: Job {{ $labels.job_id }} makes no progress.{{ if $labels.job_rank }} It waits for rank
        {{ $labels.job_rank }} on {{ $labels.host_name }}.{{ end }}
  - alert: JobFailed
    expr: max by (job_id) (last_over_time(rankscope_job_state[5m])) == 4
    labels:
      severity: critical
    annotations:
      summary: Job {{ $labels.job_id }} has failed.
  - alert: Finding
    expr: max by (job_id, finding_kind, finding_severity) (last_over_time(rankscope_job_findings{finding_kind!~"straggler|nonfinite",
      finding_severity="warning"}[45s]) or last_over_time(rankscope_job_findings{finding_kind!~"straggler|nonfinite",
      finding_severity="error"}[45s]) unless on (job_id) last_over_time(rankscope_job_hung[45s]) == 1)
      > 0
    labels:
      severity: '{{ if eq $labels.finding_severity "error" }}critical{{ else }}warning{{ end }}'
    annotations:
      summary: Job {{ $labels.job_id }} has a finding of kind {{ $labels.finding_kind }}. `rankscope report`
        tells more.
  - alert: LowGoodput
    expr: quantile by (job_id) (0.5, last_over_time(rankscope_job_goodput[45s])) < 0.5 and on (job_id)
      rankscope_job_state offset 30m
    labels:
      severity: warning
    annotations:
      summary: Job {{ $labels.job_id }} has spent {{ $value | humanizePercentage }} of its time on training.
  - alert: GpuMemoryError
    expr: max by (job_id, job_rank, host_name, hw_id) ((last_over_time(hw_errors_total{error_type="uncorrected"}[10m])
      unless hw_errors_total{error_type="uncorrected"} offset 10m or increase(hw_errors_total{error_type="uncorrected"}[10m]))
      > 0)
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.hw_id }}, of rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{
        $labels.host_name }}, has an uncorrected ECC error.'
  - alert: GpuThrottled
    expr: max by (job_id, job_rank, host_name, hw_id, reason) (avg_over_time(rankscope_gpu_throttled{reason!="power
      cap"}[2m])) > 0.5
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.hw_id }}, of rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{
        $labels.host_name }}, is throttled: {{ $labels.reason }}.'
  - alert: RestartLoop
    expr: (max by (job_id) (max_over_time(rankscope_job_attempt[1h])) - max by (job_id) (max_over_time(rankscope_job_attempt[1d]
      offset 1h)) or max by (job_id) (max_over_time(rankscope_job_attempt[1h]))) >= 3
    labels:
      severity: critical
    annotations:
      summary: Job {{ $labels.job_id }} has restarted {{ $value }} times in an hour.
  - alert: NonFiniteMetric
    expr: count by (job_id, metric_name) ((last_over_time(rankscope_metric_nonfinite_total[10m]) unless
      rankscope_metric_nonfinite_total offset 10m or increase(rankscope_metric_nonfinite_total[10m]))
      > 0) unless on (job_id) (last_over_time(rankscope_job_state[45s]) unless on (job_id) last_over_time(rankscope_job_findings{finding_kind="nonfinite"}[45s])
      > 0)
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.metric_name }} of job {{ $labels.job_id }} is NaN or infinite on {{ $value
        }} ranks.'
  - alert: Straggler
    expr: max by (job_id, job_rank, host_name) (last_over_time(rankscope_worker_straggling[45s]) == 1)
    labels:
      severity: warning
    annotations:
      summary: Rank {{ $labels.job_rank }} of job {{ $labels.job_id }} on {{ $labels.host_name }} keeps
        the others waiting.
  - alert: TelemetryDropped
    expr: sum by (job_id, signal, reason) ((last_over_time(rankscope_dropped_total[10m]) unless rankscope_dropped_total
      offset 10m or increase(rankscope_dropped_total[10m])) > 0)
    labels:
      severity: warning
    annotations:
      summary: 'Job {{ $labels.job_id }} is dropping {{ $labels.signal }}: {{ $labels.reason }}.'
