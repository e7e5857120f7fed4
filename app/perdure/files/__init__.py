"""Storing and reading file values."""
