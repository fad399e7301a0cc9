"""The checks behind `gpulse doctor` on a node. The server's checks also use the `results` module."""
