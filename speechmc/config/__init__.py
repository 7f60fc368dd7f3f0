"""Typed settings and their composition by Hydra. Nothing here imports torch."""
