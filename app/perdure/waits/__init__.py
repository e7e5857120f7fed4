"""Sending events to `wait` nodes, through a callback URL or `signal`."""
