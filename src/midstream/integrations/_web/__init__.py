"""The one web server. AG-UI and the AI SDK's UI stream are encodings of it."""
