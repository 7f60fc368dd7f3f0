"""Monte Carlo and statistical routines that are independent of the speech models."""
