"""The identity of a sweep: the settings and the file digests that determine its results."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from speechmc.audio.find import find_audio_files
from speechmc.config.compose import FILTERS, SAMPLERS, dump_settings, get_method_name, resolve_plugin
from speechmc.config.evaluation import Evaluation
from speechmc.errors import SettingsError
from speechmc.evaluation.corpus import Corpus
from speechmc.files import hash_file
from speechmc.fingerprints import fingerprint_callable
from speechmc.speakers.pretrained import fingerprint_encoder

Config = dict[str, Any]  # nested settings, as parsed from YAML or JSON

_MUTABLE_SETTINGS = ("device", "compile", "cuda_graph", "cache", "batch_trials")  # a resumed sweep may change these
_SETTINGS_CLASSES = {"sampler": SAMPLERS, "filter": FILTERS}
_EFFECTIVE_VALUE_PROPERTIES = {"sweeps": "sweep_count", "burn_in": "warmup_count"}  # of settings that may be None
_ADAPTIVE_RUN_SETTINGS = ("target_rhat", "target_ess", "superchains")  # with these, None has no fixed effective value
_DIGEST_DESCRIPTIONS = {  # by stored key
    "corpus": "the files of data.root",
    "set of noises": "the files of data.noise_folder",
    "set of files": "the premixed files, their references or the impulse responses",
}
_LEGACY_SAMPLER_DEFAULTS: Config = {"collapsed": {"sweeps": 16}, "paper": {"noise_rate": 2.0}}  # of version 0.1


def make_config(settings: Evaluation) -> Config:
    """Return the content of config.yaml."""
    return yaml.safe_load(dump_settings(settings))


def compute_identity(settings: Evaluation, corpus: Corpus | None) -> Config:
    """Return the settings, with digests of all the data files that the results depend on. The keys are stored."""
    data = settings.data
    identity = {key: value for key, value in make_config(settings).items() if key not in _MUTABLE_SETTINGS}
    identity["corpus"] = corpus.compute_fingerprint() if corpus else None
    identity["set of noises"] = _hash_audio_files(data.noise_folder)
    file_digests = _hash_audio_files(data.impulse_responses, data.noisy, data.clean, *data.sources)
    if data.rttm:
        file_digests.append(hash_file(Path(data.rttm).expanduser()))
    if file_digests:
        identity["set of files"] = file_digests
    return json.loads(json.dumps(identity))  # so that it has the types of a stored one


def describe_changes(stored: Config, requested: Config) -> list[str]:
    """Describe each difference between two identities, of which `stored` may come from an earlier release.

    An absent setting has its default, a setting that no longer exists is ignored, and a setting that may be None is
    compared by its effective value, unless the length of the run depends on its convergence.
    """
    changes = list(_describe_setting_changes(normalize_settings(stored), normalize_settings(requested)))
    if changes:  # a digest also changes with the settings that select its files
        return changes
    return [f"{files} changed" for key, files in _DIGEST_DESCRIPTIONS.items() if stored.get(key) != requested.get(key)]


def normalize_settings(identity: Config) -> Config:
    """Return the effective value in `identity`, or in a config.yaml, of each of this release's immutable settings."""
    defaults = make_config(Evaluation())
    values = defaults | identity
    settings = {key: values[key] for key in defaults if key not in _MUTABLE_SETTINGS}
    settings["data"] = {key: settings["data"].get(key, default) for key, default in defaults["data"].items()}
    for group, settings_classes in _SETTINGS_CLASSES.items():
        settings_class = settings_classes.get(settings[group].get("method"))
        if settings_class is not None and "_target_" not in settings[group]:
            with suppress(SettingsError):  # a stored value is no longer valid, so it differs from the requested one
                settings[group] = _resolve_effective_values(settings[group], settings_class)
    return settings


def compute_fingerprints(settings: Evaluation) -> dict[str, str]:
    """Return a digest of each encoder, plug-in and baseline that the sweep uses, by the setting that selects it."""
    fingerprints = {"encoder": _fingerprint_encoder_setting(settings.encoder)}
    for group in _SETTINGS_CLASSES:
        algorithm = getattr(settings, group)
        if callable(algorithm):
            fingerprints[group] = fingerprint_callable(algorithm)
    for name, entry in settings.define.items():
        if settings.methods and name not in settings.methods:
            continue
        if "_target_" in entry:
            fingerprints[f"define.{name}"] = fingerprint_callable(resolve_plugin(entry), entry)
        else:
            fingerprints[f"define.{name}.encoder"] = _fingerprint_encoder_setting(entry.get("encoder"))
    return {setting: fingerprint for setting, fingerprint in fingerprints.items() if fingerprint}


def find_legacy_defaults(stored: Config, settings: Evaluation) -> Config:
    """Return the sampler settings that have the default of version 0.1 in `stored`, and today's in `settings`.

    The command that started the sweep leaves these unset, so resuming with that command must restore them.
    """
    method_name = get_method_name(settings.sampler)
    if method_name is None or stored["sampler"].get("method") != method_name:
        return {}
    default_sampler = SAMPLERS[method_name]()
    return {
        name: legacy_value
        for name, legacy_value in _LEGACY_SAMPLER_DEFAULTS.get(method_name, {}).items()
        if stored["sampler"][name] == legacy_value and getattr(settings.sampler, name) == getattr(default_sampler, name)
    }


def override_sampler_settings(settings: Evaluation, overrides: Config) -> Evaluation:
    """Return `settings` with the fields of its sampler that `overrides` names replaced."""
    return replace(settings, sampler=replace(settings.sampler, **overrides)) if overrides else settings


def _resolve_effective_values(values: Config, settings_class: type) -> Config:
    """Return the effective value of each field of `settings_class`, given the `values` of some of them."""
    names = [field.name for field in fields(settings_class) if field.name not in _MUTABLE_SETTINGS]
    method_settings = settings_class(**{name: values[name] for name in names if name in values})
    is_adaptive = any(values.get(name) is not None for name in _ADAPTIVE_RUN_SETTINGS)
    properties = {} if is_adaptive else _EFFECTIVE_VALUE_PROPERTIES
    effective_values = {name: getattr(method_settings, properties.get(name, name)) for name in names}
    return {"method": values["method"], **effective_values}


def _describe_setting_changes(stored: Config, requested: Config, prefix: str = "") -> Iterator[str]:
    # If the method differs, its other settings are not comparable.
    keys = ["method"] if stored.get("method") != requested.get("method") else list(stored | requested)
    for key in keys:
        stored_value = stored.get(key)
        requested_value = requested.get(key)
        if isinstance(stored_value, Mapping) and isinstance(requested_value, Mapping):
            yield from _describe_setting_changes(dict(stored_value), dict(requested_value), f"{prefix}{key}.")
        elif stored_value != requested_value or (key in stored) != (key in requested):
            yield f"{prefix}{key} is {_format_value(stored, key)} there and {_format_value(requested, key)} here"


def _format_value(config: Config, key: str) -> str:
    return json.dumps(config[key], ensure_ascii=False) if key in config else "unset"


def _fingerprint_encoder_setting(encoder: Any) -> str | None:
    return fingerprint_callable(encoder) if callable(encoder) else fingerprint_encoder(encoder)


def _hash_audio_files(*directories: str | None) -> list[str]:
    paths = [Path(directory).expanduser() for directory in directories if directory]
    return [hash_file(file) for path in paths for file in find_audio_files(path)]
