"""Test an agent with no network and no key: script a model's replies, or record and replay them."""

from midstream.testing._recording import recorded
from midstream.testing._scripted import ScriptedModel, override

__all__ = ["ScriptedModel", "override", "recorded"]
