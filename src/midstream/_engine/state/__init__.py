"""A run's one state, and the entries that change it. There is no I/O here."""
