"""Threads, chat turns and conversation files."""
