"""Which job this process belongs to, and which rank it is."""
