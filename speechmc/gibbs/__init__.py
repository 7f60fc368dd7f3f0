"""Gibbs samplers for joint speaker identification and speech enhancement.

`protocol` declares the sampler interface, `collapsed` is the default sampler, and `autoregressive` is the paper's.
"""
