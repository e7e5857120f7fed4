"""The HTTP server: the REST API, the OpenAI-compatible endpoint and the static console."""
