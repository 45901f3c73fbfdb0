"""Stored conversations: a run's log in SQLite or PostgreSQL, for any process to take up."""
