"""Orchestration: the first pass, streams, enrollment, and the registry of samplers and filters."""
