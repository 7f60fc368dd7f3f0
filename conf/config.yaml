# The settings of enroll, identify, enhance and separate. Values and their meanings: speechmc/config/settings.py.
defaults:
  - settings
  - sampler: collapsed
  - filter: adapted
  - _self_
