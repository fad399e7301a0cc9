"""Probes inference servers from their own node, for when the gpulse server cannot reach them."""
