"""What users call to measure: `@prof`, `span` and `put_metric`."""
