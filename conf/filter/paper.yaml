# The bootstrap filter of the particle paper's section 3.
defaults:
  - paper_schema
