"""The data that workflows and activities exchange: plans, payloads, ops and node paths."""
