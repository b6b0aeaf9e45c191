"""From evidence to answers. Pure functions, used live by the agent and later by the report."""
