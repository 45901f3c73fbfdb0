"""A function becomes a gadget: schema, validation, context and invocation."""

from midstream._gadget.context import GadgetContext, ask_question
from midstream._gadget.gadget import Gadget, gadget

__all__ = ["Gadget", "GadgetContext", "ask_question", "gadget"]
