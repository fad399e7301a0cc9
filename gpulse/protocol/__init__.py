"""The wire formats shared by the agent, the command line and the server. Nothing here imports Django."""
