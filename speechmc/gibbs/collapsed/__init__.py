"""The default sampler: Metropolis-within-Gibbs chains with the clean signal integrated out.

Read these three modules first. docs/collapsed.md gives the reasoning.

1. `model` defines the target density: the band power of each frame, given a speaker's codeword, a channel and noise.
2. `kernel` is the Markov kernel for that density: `init`, `step` and `log_density`. Its state is in `state`, and the
   conditional updates of a step are in `updates`, `speaker_update` and `weak_noise`.
3. `sampler` is the entry point: `CollapsedSampler.infer` maps a batch of waveforms to an `Inference`, and
   `CollapsedSampler.build_kernel` to a `Kernel`.

The other modules, in the order of the data flow:

- Enrollment: `codebook` fits a speaker's codebooks, and `speaker_models` loads them onto a device.
- Before sampling: `frames` computes the observations, `shortlist` selects the candidate speakers with the EM of
  `search`, and `proposal` tabulates the proposal distribution of each frame's state. `adaptation` improves those
  tables for a long run.
- Sampling: `chains` is the short run of `infer`, and `variates` draws the random numbers of a sweep.
- After sampling: `mask` computes the posterior Wiener mask, and `draws` converts draws to the documented units.
- Numerical routines: `spectra` (variances), `likelihood` (incremental updates), `derivatives` (Newton steps) and
  `state_scores` (tables).

`sbc` checks the kernel by simulation-based calibration.
`overlap` reuses the codebooks to find the two speakers of a mixture, for separation.
"""
