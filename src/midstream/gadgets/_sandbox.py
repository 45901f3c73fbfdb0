"""The name under which the command line still imports `confine`."""

from midstream.gadgets._paths import confine

__all__ = ["confine"]
