# @package _global_
# Disables one stage at a time. For task=separate, use experiment=ablation_separation.
methods: [collapsed, no_chains, no_refiner, no_cepstra, no_embedder, no_library]
define:
  no_chains: {method: collapsed, without: [chains]}
  no_refiner: {method: collapsed, without: [refiner]}
  no_cepstra: {method: collapsed, without: [cepstra]}
  no_embedder: {method: collapsed, without: [embedder]}
  no_library: {method: collapsed, without: [library]}
snrs: [0, 10]
