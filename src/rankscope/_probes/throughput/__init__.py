"""Counting the samples and tokens that a rank takes in, from the shapes of a few steps' batches."""
