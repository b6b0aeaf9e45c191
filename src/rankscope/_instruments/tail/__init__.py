"""Following log files: bytes to lines, and lines to records."""
