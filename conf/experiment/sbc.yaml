# @package _global_
# Simulation-based calibration: if a sampler is correct, the rank of a simulated true value among its draws is uniform.
# See sbc.csv, figures/sbc_collapsed.pdf and figures/sbc_ar.pdf.
task: sbc
methods: [collapsed, ar]
repeats: 500  # replications
samples: 19  # thinned draws of each, which give 20 possible ranks
