"""Continuing paused and failed runs: with an edited flow, past a skipped step, or many at once."""
