"""Webhook triggers: receiving and storing deliveries, starting their runs, and listing and replaying them."""
