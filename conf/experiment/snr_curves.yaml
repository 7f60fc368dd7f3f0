# @package _global_
# The README's curves: joint inference versus enhancement followed by identification.
sampler: {sweeps: 64}
methods: [collapsed, generic_then_identify]
snrs: [-10, -5, 0, 5, 10, 20]
