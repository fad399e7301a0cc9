"""Reads GPUs through NVML, in a child process that may hang without stopping the agent."""
