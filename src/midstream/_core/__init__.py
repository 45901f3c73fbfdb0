"""The shared words: messages, events, results, usage and errors."""
