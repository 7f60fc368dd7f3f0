"""Gibbs samplers for an autoregressive (AR) speech model in white noise.

C. wa Maina and J. M. Walsh, "Joint Speech Enhancement and Speaker Identification Using Monte Carlo Methods" (2009).
Section and equation numbers in this package refer to that paper.

Samplers:
    paper: `sampler=paper`. Algorithm 1 as printed (`run_sweep`), the initial values of section 5.1, and the
        estimates of equations 12, 13 and 15. Start here.
    exact, exact_kernel: `sampler=ar`. The same model, with a draw of the source in place of the smoother's mean.
    baseline: `sampler=ml`. The maximum-likelihood identifier of section 5.2.

Model:
    framing: The blocks of section 2, within which the AR coefficients are constant.
    source: Equations 1 to 7: the state-space form, and the full conditional of the source S.
    speakers: Equations 8 to 10: the Gaussian mixture prior on the AR coefficients, and its EM training.
    conditionals: Section 4: the full conditionals of equation 11 for the coefficients and both precisions.
    marginal: The likelihood with the source integrated out, and its derivatives.
    laplace, jumps: The exact kernel's proposals, and its Metropolis-Hastings jumps between mixture components.
    kernel: What the two Markov kernels share: their priors, their log density and the recorded draws.
    chains: The result of a fixed-length run, and the adapter to the engine.
    sbc: Simulation-based calibration of the exact kernel.
"""
