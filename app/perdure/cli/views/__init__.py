"""Terminal output for runs, batches, threads and prompts."""
