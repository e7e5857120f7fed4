"""Serving a shared task queue."""
