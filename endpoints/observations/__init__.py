"""What health checks, generation probes and platform polls have observed, in the form in which it is stored."""
