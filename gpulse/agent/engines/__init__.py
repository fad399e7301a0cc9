"""Finds vLLM, SGLang and TGI process trees, describes each launch, and gathers evidence when one exits."""
