"""The activities, which perform all I/O: node runners, model calls and tools."""
