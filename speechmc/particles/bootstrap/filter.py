"""`filter=paper`: the adapter between the engine and `separation.separate_mixtures`."""

import torch
from torch import Tensor

from speechmc.config.filters import PaperFilter
from speechmc.inference.memory import index_fields
from speechmc.inference.randomness import Randomness
from speechmc.library import Library, ModelSpec
from speechmc.library.speaker import Arrays
from speechmc.particles.bootstrap.codebook import Codebook, fit_codebook
from speechmc.particles.bootstrap.separation import separate_mixtures
from speechmc.particles.protocol import Separated

_STORED_NAMES = ("cepstra", "transition", "pitch")  # the array names in a library, in `Codebook` field order


class BootstrapFilter:
    """The paper's `Filter`, for any pair of speakers in `library`."""

    def __init__(self, settings: PaperFilter, library: Library, device: torch.device) -> None:
        arrays = library.get_models(self.make_model_spec(settings), device)
        self.settings = settings
        self.codebooks = Codebook(*(torch.from_numpy(arrays[name]).to(device) for name in _STORED_NAMES))

    @staticmethod
    def make_model_spec(settings: PaperFilter) -> ModelSpec:
        """Return the library key and the fitting function of the codebooks that `settings` describe."""

        def fit_models(waveforms: list[Tensor]) -> list[Arrays]:
            codebooks = (fit_codebook(speech, settings.codewords, settings.coefficients) for speech in waveforms)
            return [{name: field.cpu().numpy() for name, field in zip(_STORED_NAMES, fields)} for fields in codebooks]

        return ModelSpec(f"mfcc-1-{settings.codewords}-{settings.coefficients}", fit_models)

    def separate(self, audio: Tensor, speakers: Tensor, randomness: Randomness) -> Separated:
        """Split `audio` (batch, sample) between the library indices `speakers` (batch, 2)."""
        codebooks = [index_fields(self.codebooks, speaker) for speaker in speakers.unbind(1)]
        return separate_mixtures(audio, codebooks, randomness, self.settings)
