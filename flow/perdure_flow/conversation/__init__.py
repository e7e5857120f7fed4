"""Conversations: messages, thread turns, context windows and tables."""
