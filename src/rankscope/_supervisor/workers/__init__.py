"""Each worker as its supervisor sees it: its statuses, its processes and what it printed."""
