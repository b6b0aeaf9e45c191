"""Where a step's time goes. The job's thread leaves marks, and ours turns them into steps."""
