"""What changed between two runs, and what is only noise."""
