"""Listing, retrying and testing notifications."""
