# The model of wa Maina and Walsh, sampled exactly.
defaults:
  - ar_schema
