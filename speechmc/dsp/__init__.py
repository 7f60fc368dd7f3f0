"""Signal processing. Time is the last axis of a waveform; spectra are (..., frame, bin)."""
