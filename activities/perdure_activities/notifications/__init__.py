"""Notifications: `notifier` stores them with the change that they report, and `dispatcher` delivers them."""
