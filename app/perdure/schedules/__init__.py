"""Schedules. Temporal wakes a server at each time, and the store decides which times are due and which runs start."""
