"""What runs and batches share: ids, start options, inputs, placement and the lifecycle."""
