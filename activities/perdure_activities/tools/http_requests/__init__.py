"""The HTTP requests of `http` nodes: URLs, request bodies, sending and response bodies."""
