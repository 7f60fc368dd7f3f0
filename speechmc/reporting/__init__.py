"""TensorBoard and figures."""
