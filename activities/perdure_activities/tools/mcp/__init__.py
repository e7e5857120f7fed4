"""The client for Model Context Protocol (MCP) servers."""
