"""Scheduling, invoking and cancelling activities within Temporal's limits."""
