"""The web pages, their forms, and the websocket that keeps them up to date."""
