"""The queue for rate-limited calls, which all processes share through the store."""
