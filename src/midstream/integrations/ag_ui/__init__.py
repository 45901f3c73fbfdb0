"""An agent as an ASGI app that speaks the AG-UI protocol."""

from midstream.integrations._extras import needs_extra
from midstream.integrations._serving import Caller

with needs_extra("ag-ui"):
    from midstream.integrations.ag_ui._app import AgentApp

__all__ = ["AgentApp", "Caller"]
