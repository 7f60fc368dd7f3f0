# @package _global_
# The filter with sampling, and with every random draw replaced by the most probable value.
task: separate
methods: [adapted, no_randomness]
define:
  no_randomness: {method: adapted, without: [randomness]}
noises: [none]
data: {test_utterances: 2}
