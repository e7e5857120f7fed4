"""Temporal workers and clients, the embedded Temporal server, the local model server and backups."""
