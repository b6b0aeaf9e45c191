"""A job's lines and events as one stream, in memory that does not grow with the journal."""
