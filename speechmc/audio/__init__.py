"""Chunked audio input and output. Samples are float32 tensors (channel, sample)."""
