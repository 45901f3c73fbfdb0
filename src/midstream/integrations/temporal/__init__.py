"""Durable runs on Temporal: the ordinary `Agent`, continued by any worker if its own dies."""

from midstream.integrations._extras import needs_extra

with needs_extra("temporal"):
    from midstream.integrations.temporal._agent import DurableAgent
    from midstream.integrations.temporal._run import DurableRun

__all__ = ["DurableAgent", "DurableRun"]
