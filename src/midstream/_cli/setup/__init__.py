"""What a user has set up for coding agents: notes, skills, slash commands and MCP servers."""

from midstream._cli.setup.loading import Setup
from midstream._cli.setup.mcp_file import McpFile
from midstream._cli.setup.slash_commands import SlashCommand

__all__ = ["McpFile", "Setup", "SlashCommand"]
