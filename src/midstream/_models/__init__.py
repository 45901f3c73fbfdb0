"""Models: four wires on one HTTP transport, the table of hosts, and the embedded engine."""
