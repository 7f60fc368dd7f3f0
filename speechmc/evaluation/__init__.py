"""Corpora, mixing, metrics and sweeps: `speechmc evaluate`."""
