"""Translation between the OpenAI chat completions format and a chat flow's inputs and reply."""
