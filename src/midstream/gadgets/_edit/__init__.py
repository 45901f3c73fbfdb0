"""Search and replace on text, with no I/O.

The request is the difference between `search` and `replace`. `locate` finds the one place for it, `merge`
carries the difference over to the file's own lines, and `indentation` translates the request's margins.
"""
