"""Modules that run inside the sandbox, which imports `re.py` as `_script_re`, and so on.

They give Python's meaning to what Monty lacks or does in another way. The host only reads their text, so they
must keep to what Monty runs by itself.
"""
