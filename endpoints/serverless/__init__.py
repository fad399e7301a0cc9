"""Serverless (RunPod) endpoints, whose state comes from their job queue and workers and not from replicas."""
