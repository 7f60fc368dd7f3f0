# An adapted proposal, sums over all ancestors, a backward pass and a soft mask.
defaults:
  - adapted_schema
