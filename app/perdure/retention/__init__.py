"""Deleting old runs and batches."""
