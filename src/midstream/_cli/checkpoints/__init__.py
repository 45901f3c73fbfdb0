"""Checkpoints: what each turn changed in the working directory, for /undo, /redo and /diff.

`recording` looks at the folder before and after each call that can change it, so that a user's edits between
calls are not taken for the turn's. `scan` does the looking, `git` keeps the content, and `turns` keeps the
record. `plan` compares a turn with the folder as it is now, and `restore` carries a plan out.
"""

from midstream._cli.checkpoints.checkpoints import Checkpoints
from midstream._cli.checkpoints.plan import Plan

__all__ = ["Checkpoints", "Plan"]
