# @package _global_
# Figure 2 of the particle paper: a mixture, its sources and their reconstructions, with codebooks trained on
# those sources, as in the paper, and with enrolled codebooks. See figures/reconstruction_*.pdf.
task: separate
methods: [oracle, enrolled, adapted]
define:
  oracle: {method: paper, pitch_centres: utterance, oracle: true}
  enrolled: {method: paper, pitch_centres: utterance}
noises: [none]
data: {max_speakers: 2, test_utterances: 2, stranger_share: 0}
