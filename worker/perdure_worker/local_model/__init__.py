"""`local/` models: Hugging Face weights served by a private Ollama daemon."""
