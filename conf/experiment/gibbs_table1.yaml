# @package _global_
# Table 1 of the Gibbs paper: MCMC against ML for two speakers, tested on both.
# The paper tests one speaker: for that table, select its rows of trials.csv by `truth`. See docs/autoregressive.md.
task: identify
methods: [paper, ml]
define:
  ml: {method: ml, order: 2, components: 4}
snrs: [6, 8, 10, 12, 20]
repeats: 5
data: {max_speakers: 2, test_utterances: 10, stranger_share: 0}
