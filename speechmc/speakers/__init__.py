"""Speaker recognition models that complement the sampler's scores, and the calibration that fuses them."""
