"""Termination of child processes after a cancellation or a crash of the worker."""
