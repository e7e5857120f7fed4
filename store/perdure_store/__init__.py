"""The store: flow snapshots, large values, run records, threads and live events, in SQLite or PostgreSQL."""
