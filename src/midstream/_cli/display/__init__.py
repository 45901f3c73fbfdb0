"""What is shown of a run, on a terminal or in a pipe, and the keys that are typed meanwhile."""
