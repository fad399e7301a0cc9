"""The node agent, which reads a node's GPUs, processes and logs and pushes reports to the server."""
