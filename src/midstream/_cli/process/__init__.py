"""The process itself: signals, exit codes, standard streams and the log."""
