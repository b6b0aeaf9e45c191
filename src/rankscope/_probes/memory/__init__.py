"""A rank's memory: the device's allocator, the shapes of its inputs, and what fills it."""
