"""What schedules and webhooks share: the served version of each flow, and the start of a triggered run."""
