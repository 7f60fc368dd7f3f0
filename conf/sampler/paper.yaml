# Algorithm 1 of wa Maina and Walsh, as printed.
defaults:
  - paper_schema
