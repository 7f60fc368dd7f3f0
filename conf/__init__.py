"""Hydra configuration, installed as `speechmc.conf`."""
