"""Probes of the servers on this node, for a gpulse server that cannot reach them."""
