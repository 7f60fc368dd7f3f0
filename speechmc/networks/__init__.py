"""The small bundled neural networks. docs/models.md is their model card."""
