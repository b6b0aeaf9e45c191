"""What runs beside a node's workers: their output and status, the findings, and any action."""
