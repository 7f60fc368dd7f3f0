"""The parts of `benchmarks/devices.py`: `cases` lists what to run, `scheduler` runs it, and `report` presents it."""
