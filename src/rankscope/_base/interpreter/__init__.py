"""Reading the job's stacks and wrapping its functions, without changing what they do."""
