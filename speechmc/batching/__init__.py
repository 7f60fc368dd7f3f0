"""Conversion between recordings of any length, sample rate and channel count, and batches of blocks on the device."""
