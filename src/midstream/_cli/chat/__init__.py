"""A conversation: its turns, the chat at a terminal with its slash commands, and how it is saved."""
