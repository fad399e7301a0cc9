"""Which cards Kubernetes or Slurm has handed out, whether or not anything runs on them."""
