"""`rankscope exec` and `watch()`: ranks that another program starts, and that name themselves."""
