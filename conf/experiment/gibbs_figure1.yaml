# @package _global_
# Figure 1 of the Gibbs paper: all 100 draws of a frame's AR coefficients at 33 dB SNR, with its LPC estimate.
# See figures/ar_coefficients_paper.pdf.
defaults:
  - override /sampler: paper

sampler: {burn_in: 0, sweeps: 100}
methods: [paper]
snrs: [33]
data: {max_speakers: 2, test_utterances: 1, stranger_share: 0}
