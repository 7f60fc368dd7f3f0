"""Resolving the settings `methods` and `define` to the methods of a sweep."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from speechmc.batching.device import resolve_device
from speechmc.config.compose import FILTERS, SAMPLERS, get_method_name, resolve_plugin
from speechmc.config.evaluation import Evaluation
from speechmc.config.samplers import Collapsed
from speechmc.errors import SettingsError
from speechmc.evaluation.baselines import Baseline
from speechmc.evaluation.methods import (
    CascadeMethod,
    DiarizationMethod,
    JointMethod,
    Method,
    OracleSeparationMethod,
    SeparationMethod,
    UnprocessedMethod,
)
from speechmc.library import Library

INPUT_METHOD = "input"
CASCADE_METHOD = "generic_then_identify"
_RESERVED_KEYS = ("method", "oracle", "without", "encoder")  # a `define` entry's other keys are its method's settings

MethodFactory = Callable[[Library], Method]


def select_methods(settings: Evaluation) -> dict[str, MethodFactory]:
    """Return a factory for each method to run, by name. An invalid name or setting raises here, before any work."""
    settings = _disable_implicit_encoder(settings)
    is_separation = settings.task == "separate"
    settings_classes = FILTERS if is_separation else SAMPLERS
    algorithm = settings.filter if is_separation else settings.sampler
    algorithm_name = get_method_name(algorithm) or "custom"

    available = {name: _make_engine_factory(settings, cls()) for name, cls in settings_classes.items()}
    available[algorithm_name] = _make_engine_factory(settings, algorithm)
    default_names = [algorithm_name]
    if settings.task in ("enhance", "identify") and not settings.data.noisy:
        cascade_sampler = algorithm if isinstance(algorithm, Collapsed) else Collapsed()
        available[CASCADE_METHOD] = partial(CascadeMethod, settings=replace(settings, sampler=cascade_sampler))
        default_names.append(CASCADE_METHOD)
    for name, entry in settings.define.items():
        available[name] = _resolve_definition(settings, name, entry, settings_classes)
        default_names.append(name)

    factories: dict[str, MethodFactory] = {}
    if settings.task in ("enhance", "separate"):
        factories[INPUT_METHOD] = lambda library: UnprocessedMethod()
    for name in settings.methods or default_names:
        if name not in available or name == INPUT_METHOD:
            raise SettingsError(f"methods: there is no {name}; the choices are {', '.join(available)}")
        factories[name] = available[name]
    return factories


def _disable_implicit_encoder(settings: Evaluation) -> Evaluation:
    """`encoder=None` selects the encoder of the library, which in a cached library is whichever another sweep used."""
    return replace(settings, encoder="none") if settings.encoder is None else settings


def _make_engine_factory(settings: Evaluation, algorithm: object) -> MethodFactory:
    """Run `algorithm`, the settings or the factory of a sampler or a filter, through the engine."""
    if settings.task == "separate":
        return partial(SeparationMethod, settings=replace(settings, filter=algorithm))
    if settings.task == "converse":
        return partial(DiarizationMethod, settings=replace(settings, sampler=algorithm))
    return partial(JointMethod, settings=replace(settings, sampler=algorithm), enhance=settings.task == "enhance")


def _resolve_definition(
    settings: Evaluation, name: str, entry: object, settings_classes: Mapping[str, type]
) -> MethodFactory:
    """Resolve `define.<name>`: a user's `_target_`, or a variant of a built-in `method`."""
    if isinstance(entry, dict) and "_target_" in entry:
        target = resolve_plugin(entry)
        if _is_engine_plugin(target.func):
            return _make_engine_factory(settings, target)
        return lambda library: Baseline(name, target, settings.task, library, resolve_device(settings.device))
    if not isinstance(entry, dict) or entry.get("method") not in settings_classes:
        raise SettingsError(f"define.{name} needs a _target_, or a method from {', '.join(settings_classes)}")
    return _resolve_variant(settings, name, entry, settings_classes[entry["method"]])


def _resolve_variant(settings: Evaluation, name: str, entry: Mapping[str, Any], settings_class: type) -> MethodFactory:
    """Apply the overrides and ablations of `entry` to the built-in method that `settings_class` configures."""
    overrides = {key: value for key, value in entry.items() if key not in _RESERVED_KEYS}
    unknown_keys = overrides.keys() - {field.name for field in fields(settings_class)}
    if unknown_keys:
        raise SettingsError(f"there is no setting define.{name}.{unknown_keys.pop()}")
    ablations = entry.get("without", settings.without)
    if isinstance(ablations, str):
        ablations = [ablations]
    disabled_stages = [stage for stage in ablations if stage != "library"]
    settings = replace(settings, without=disabled_stages, encoder=entry.get("encoder", settings.encoder))
    settings = _disable_implicit_encoder(settings)
    if entry.get("oracle"):
        if settings.task != "separate" or settings.data.noisy:
            raise SettingsError(f"define.{name}.oracle needs task=separate on a corpus of speakers")
        return lambda library: OracleSeparationMethod(replace(settings, filter=settings_class(**overrides)))
    factory = _make_engine_factory(settings, settings_class(**overrides))
    if "library" in ablations:
        return lambda library: factory(Library())
    return factory


def _is_engine_plugin(target: Callable[..., object]) -> bool:
    """Return whether `target` builds a sampler or a filter from a library and a device. Otherwise it is a baseline."""
    if hasattr(target, "infer") or hasattr(target, "separate"):
        return not hasattr(target, "forward")
    return list(inspect.signature(target).parameters)[:2] == ["library", "device"]
