"""Backing up and restoring the data directory."""
