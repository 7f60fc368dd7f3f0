# @package _global_
# Figure 2 of the Gibbs paper: the posterior probability of the true speaker out of two, from 3 to 30 dB SNR.
# See figures/posterior.pdf.
task: identify
methods: [paper]
snrs: [3, 6, 9, 12, 15, 18, 21, 24, 27, 30]
data: {max_speakers: 2, test_utterances: 10, stranger_share: 0}
