"""Pages and the websocket that keeps them live."""
