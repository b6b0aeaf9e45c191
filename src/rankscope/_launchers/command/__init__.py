"""`rankscope exec` and `watch()`: observing ranks that some other program starts.

The parent process runs `parent`, and starts the supervisor with `plan`. Each Python process under
the command runs `client` and `hooks`, which tell the supervisor what it does. In the supervisor,
`main` does the waiting and the I/O, and `controller` makes the decisions, one step at a time.
"""
