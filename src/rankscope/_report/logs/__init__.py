"""A job's lines and events as one stream. Memory use does not grow with the journal."""
