"""Detecting, storing and redacting secrets."""
