"""`filter=adapted`, the default: the paper's two-chain model with an adapted proposal, smoothing and a soft mask.

`filter.AdaptedFilter` runs these modules in order:

    pooling: The reduced band axis on which the proposal runs.
    state_tables: The spectra, priors and transitions of both speakers' states.
    noise: The stationary noise spectrum of the mixture.
    observation: The per-frame terms of the likelihood and of the proposal.
    proposal: An importance sample of states for a frame, around the least-squares gains of equations 12 to 15.
    beam: The forward step: the max-interaction likelihood of equation 20, summed over all ancestors.
    masks: Wiener masks from the smoothed states.
    assignment: A network that reassigns the two masks to the speakers.

`speaker_model` defines the enrolled model, and `training` and `codebook` fit it.
"""
