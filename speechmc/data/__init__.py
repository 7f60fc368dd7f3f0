"""Paths of the bundled synthetic corpus and fitted models. README.md in this directory has the credits."""

from pathlib import Path

_DATA_DIRECTORY = Path(__file__).parent

DEMO_CORPUS_DIRECTORY = _DATA_DIRECTORY / "voices"
GENERIC_PRIOR_PATH = _DATA_DIRECTORY / "generic.safetensors"
REFINER_PATH = _DATA_DIRECTORY / "refiner.safetensors"
EMBEDDER_PATH = _DATA_DIRECTORY / "embedder.safetensors"
UBM_PATH = _DATA_DIRECTORY / "background.safetensors"
COHORT_PATH = _DATA_DIRECTORY / "cohort.safetensors"
CALIBRATION_PATH = _DATA_DIRECTORY / "calibration.json"
FILTER_PARAMETERS_PATH = _DATA_DIRECTORY / "filter.json"
ASSIGNER_PATH = _DATA_DIRECTORY / "assigner.safetensors"
CLUSTERING_PARAMETERS_PATH = _DATA_DIRECTORY / "turns.json"
