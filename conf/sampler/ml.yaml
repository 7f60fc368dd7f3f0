# The baseline of wa Maina and Walsh, for identification only: Levinson-Durbin, then the likelihood of each speaker.
defaults:
  - ml_schema
