"""`filter=paper`: the published bootstrap particle filter on two MFCC chains.

`codebook.fit_codebook` and `separation.separate_mixtures` are functions of tensors, and `filter.BootstrapFilter`
connects them to a library. The steps of section 3, in the paper's order:

    Pitch extraction                        separation.estimate_open_loop_pitch
    MFCC codebook                           codebook.fit_codebook
    Particle design, sampling               model.TwoSpeakerModel.sample_particles
    Create envelope                         model.build_model
    Adaptive pitch codebook                 model.TwoSpeakerModel.find_pitch_candidates
    Add pitch, gains (equations 12 to 19)   reconstruction.build_components, fit_gains, reconstruct_spectra
    Likelihood (equations 20 and 24)        reconstruction.compute_distances, model.TwoSpeakerModel.weight_particles
    Pitch penalty (equations 21 to 23)      model.compute_pitch_log_penalty
    Weights, resampling (9 to 11)           recursion.advance_filter
    Final reconstruction                    speechmc.inference.bootstrap.trace_best_path
"""
