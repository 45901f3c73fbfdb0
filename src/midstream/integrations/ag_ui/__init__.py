"""An agent as an ASGI app that speaks the AG-UI protocol."""

from midstream.integrations._extras import needs_extra

with needs_extra("ag-ui"):
    from midstream.integrations.ag_ui._app import AgentApp, Caller
    from midstream.integrations.ag_ui._pauses import PauseStore

__all__ = ["AgentApp", "Caller", "PauseStore"]
