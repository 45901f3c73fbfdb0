"""Views of an agent for other systems. Each module needs the extra of its name."""
