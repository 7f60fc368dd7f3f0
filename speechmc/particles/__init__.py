"""Particle filters that separate two known speakers.

Section and equation numbers in this package refer to the particle-filter paper cited in docs/separation.md.

    bootstrap: `filter=paper`. The paper's algorithm; its docstring maps each step of section 3 to a function.
    adapted: `filter=adapted`, the default.
    protocol: The contract between the engine and a filter.
    spectra: The spectral front end of both filters.
"""
