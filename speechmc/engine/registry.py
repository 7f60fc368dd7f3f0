"""The implementation and the speaker model of each built-in sampler and filter, and the construction of plug-ins."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from speechmc.config.filters import Adapted, PaperFilter
from speechmc.config.samplers import Autoregressive, Collapsed, MaximumLikelihood, PaperGibbs
from speechmc.config.settings import Settings
from speechmc.errors import SettingsError
from speechmc.gibbs.autoregressive.baseline import MaximumLikelihoodIdentifier
from speechmc.gibbs.autoregressive.exact import ExactSampler
from speechmc.gibbs.autoregressive.paper import PaperSampler
from speechmc.gibbs.collapsed.sampler import CollapsedSampler
from speechmc.gibbs.protocol import Sampler
from speechmc.inference.acceleration import Accelerator
from speechmc.library import Library, ModelSpec
from speechmc.particles.adapted.filter import AdaptedFilter
from speechmc.particles.bootstrap.filter import BootstrapFilter
from speechmc.particles.protocol import Filter
from speechmc.speakers import profiles

Method = TypeVar("Method")

# A filter with up to `_REFERENCE_PARTICLES` takes `_FILTER_MEMORY_FACTOR` times the memory of the first pass.
_FILTER_MEMORY_FACTOR = 4
_REFERENCE_PARTICLES = 2048

_SAMPLERS: dict[type, Callable[..., Sampler]] = {
    Collapsed: CollapsedSampler,
    Autoregressive: ExactSampler,
    PaperGibbs: PaperSampler,
    MaximumLikelihood: MaximumLikelihoodIdentifier,
}
_FILTERS: dict[type, Callable[..., Filter]] = {Adapted: AdaptedFilter, PaperFilter: BootstrapFilter}
_MODEL_SPECS: dict[type, Callable[[Any], ModelSpec]] = {
    Collapsed: CollapsedSampler.make_model_spec,
    Autoregressive: ExactSampler.make_model_spec,
    PaperGibbs: PaperSampler.make_model_spec,
    MaximumLikelihood: MaximumLikelihoodIdentifier.make_model_spec,
    Adapted: AdaptedFilter.make_model_spec,
    PaperFilter: BootstrapFilter.make_model_spec,
}


def make_sampler(settings: Settings, library: Library, device: torch.device) -> Sampler:
    """Build `settings.sampler` for the speakers of `library`, on `device`."""
    options = {"runs_chains": "chains" not in settings.without} if type(settings.sampler) is Collapsed else {}
    return _make_method("sampler", _SAMPLERS, settings.sampler, library, device, options)


def make_filter(settings: Settings, library: Library, device: torch.device) -> Filter:
    """Build `settings.filter` for the speakers of `library`, on `device`."""
    options = {"is_random": "randomness" not in settings.without} if type(settings.filter) is Adapted else {}
    return _make_method("filter", _FILTERS, settings.filter, library, device, options)


def make_accelerator(settings: Settings, method: Any, device: torch.device) -> Accelerator:
    """Return an accelerator for the pass that runs `method`, which is `settings.sampler` or `settings.filter`."""
    override = method.cuda_graph if isinstance(method, Collapsed | Adapted) else None
    return Accelerator(device, settings.compile, settings.cuda_graph if override is None else override)


def get_filter_memory_factor(settings: Settings) -> float:
    """Return the memory of `settings.filter` per second of audio, relative to that of the first pass."""
    is_built_in = isinstance(settings.filter, Adapted | PaperFilter)
    particle_count = settings.filter.particles if is_built_in else _REFERENCE_PARTICLES
    return _FILTER_MEMORY_FACTOR * max(1, particle_count / _REFERENCE_PARTICLES)


def list_model_specs(settings: Settings) -> list[ModelSpec]:
    """Return the speaker models of the default methods, and of the built-in methods that `settings` selects."""
    methods = [Collapsed(), Adapted(), settings.sampler, settings.filter]
    method_specs = [_MODEL_SPECS[type(method)](method) for method in methods if type(method) in _MODEL_SPECS]
    return [profiles.make_model_spec(), *method_specs]


def _make_method(
    role: str,
    implementations: dict[type, Callable[..., Method]],
    setting: Any,
    library: Library,
    device: torch.device,
    options: dict[str, bool],
) -> Method:
    """Build a built-in method, which `library` caches for later calls, or call the factory of a plug-in."""
    if implementation := implementations.get(type(setting)):
        snapshot = replace(setting)  # validates again, and keeps the caller's later edits out of the cache
        cache_key = (snapshot, device, options)
        return library.get_cached(role, cache_key, lambda: implementation(snapshot, library, device, **options))
    if not callable(setting) or setting in implementations:
        example = next(iter(implementations)).__name__
        raise SettingsError(f"{role} must be settings such as {example}(), or a factory, got {setting!r}")
    return setting(library, device)
