"""Looking into the job's Python, and wrapping its functions, without changing what they do."""
