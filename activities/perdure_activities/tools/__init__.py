"""The implementations of side effects and agent tools: commands, HTTP requests, Python functions, files and MCP."""
