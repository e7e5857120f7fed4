"""Execution of a user's Python functions in a pool of child processes."""
