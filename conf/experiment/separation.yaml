# @package _global_
# Separation gain against the level ratio of the two sources, with and without noise.
task: separate
methods: [adapted]
noises: [none, pink]
snrs: [10]
ratios: [0, 6, 12]
data: {test_utterances: 1}
