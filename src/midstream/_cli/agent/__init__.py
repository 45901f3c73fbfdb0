"""The coding agent: its system prompt, its gadgets and its MCP servers."""
