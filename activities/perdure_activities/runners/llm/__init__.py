"""The runner of the `llm` node: its model configs, prompt, history and tools."""
