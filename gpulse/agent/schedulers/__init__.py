"""Finds which GPUs Kubernetes or Slurm has allocated, whether or not anything runs on them."""
