"""Running expensive computations in a helper process, so that they cannot block the event loop."""
