# Gibbs chains with the clean signal integrated out.
defaults:
  - collapsed_schema
