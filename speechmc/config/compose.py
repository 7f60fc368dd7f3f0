"""Composition of typed settings from Hydra overrides."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from speechmc.config.evaluation import Evaluation
from speechmc.config.filters import Adapted, PaperFilter
from speechmc.config.samplers import Autoregressive, Collapsed, MaximumLikelihood, PaperGibbs
from speechmc.config.settings import Settings
from speechmc.errors import SettingsError

CONFIG_MODULE = "speechmc.conf"
SAMPLERS: dict[str, Any] = {"collapsed": Collapsed, "ar": Autoregressive, "paper": PaperGibbs, "ml": MaximumLikelihood}
FILTERS: dict[str, Any] = {"adapted": Adapted, "paper": PaperFilter}
DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
_PATH_KEYS = (
    "encoder",
    "data.root",
    "data.noise_folder",
    "data.impulse_responses",
    "data.noisy",
    "data.clean",
    "data.rttm",
)

SettingsT = TypeVar("SettingsT", bound=Settings)


def register_schemas() -> None:
    """Register the settings dataclasses in Hydra's config store."""
    store = ConfigStore.instance()
    for name, settings_type in (("settings", Settings), ("evaluation", Evaluation)):
        schema = OmegaConf.structured(settings_type)
        # The selected option of each config group supplies its own schema.
        schema.sampler = None
        schema.filter = None
        store.store(name, schema)
    for group, methods in (("sampler", SAMPLERS), ("filter", FILTERS)):
        for name, method in methods.items():
            store.store(f"{name}_schema", method, group=group)


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    """Convert Hydra, OmegaConf and YAML errors to a one-line `SettingsError` that names the setting."""
    try:
        yield
    except MissingConfigException as error:
        options = [option for option in error.options or () if not option.endswith("_schema")]
        raise SettingsError(f"there is no {error.missing_cfg_file}; the choices are {', '.join(options)}") from error
    except yaml.YAMLError as error:
        raise SettingsError(" ".join(str(error).split())) from error
    except ValueError as error:
        if "Config group override" not in str(error):
            raise
        raise SettingsError("sampler=, filter= and experiment= each take a name, and not null or a number") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise SettingsError(_format_hydra_error(error)) from error


def _format_hydra_error(error: Exception) -> str:
    unknown_key_match = re.match(r"Could not override '(.*?)'", str(error))
    if unknown_key_match:
        return f"there is no setting {unknown_key_match[1]}"
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    message = str(cause).splitlines()[0]
    file_match = re.match(r"In '(.*?)': \w+ raised while composing config:\n(.*)", str(error))
    if file_match:
        message = f"{file_match[1]}.yaml: {file_match[2]}"
        if "ConfigKeyError" in file_match[0]:
            message += "; check the key's spelling, and that any '# @package _global_' is the file's first line"
    key = getattr(cause, "full_key", None)
    return f"{key}: {message}" if key else message


def build_settings(config: DictConfig, settings_type: type[SettingsT]) -> SettingsT:
    """Convert `config` to `settings_type`. A built-in method becomes its dataclass, and a `_target_` a factory."""
    unknown_keys = set(config) - {spec.name for spec in fields(settings_type)}
    if unknown_keys:
        raise SettingsError(f"there is no setting {unknown_keys.pop()!s}")
    values: dict[str, Any] = {
        str(key): OmegaConf.to_object(node) if OmegaConf.is_config(node) else node for key, node in config.items()
    }
    for group in ("sampler", "filter"):
        values[group] = resolve_plugin(values[group])
    return settings_type(**values)


def resolve_plugin(method: Any) -> Any:
    """Return the factory that a dictionary with a `_target_` names, or any other `method` unchanged."""
    if isinstance(method, dict) and "_target_" in method:
        with translate_hydra_errors():
            return instantiate(method, _partial_=True, _convert_="all")
    return method


def quote_path_override(override: str) -> str:
    """Quote the path in `override`, if any, so that Hydra's grammar does not parse its commas, brackets or accents."""
    key, _, value = override.partition("=")
    if key in DIRECTORY_KEYS:
        is_path = "${" not in value and value[:1] not in "'\""
    else:
        is_path = key in _PATH_KEYS and bool(value) and Path(value).expanduser().exists()
    if not is_path:
        return override
    escaped = value.replace("${", r"\${").replace("'", r"\'")
    return f"{key}='{escaped}'"


def compose_settings(overrides: Sequence[str] = ()) -> Settings:
    """Return the `Settings` that the Hydra `overrides` select, as on the command line."""
    if not overrides:
        return Settings()
    register_schemas()
    with translate_hydra_errors(), initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        config = compose("config", [quote_path_override(override) for override in overrides])
        return build_settings(config, Settings)


def get_method_name(method: Any) -> str | None:
    """Return the config name of a built-in sampler's or filter's settings, or None for any other `method`."""
    for name, settings_type in (*SAMPLERS.items(), *FILTERS.items()):
        if type(method) is settings_type:
            return name
    return None


def dump_settings(settings: Settings) -> str:
    """Serialize every field of `settings` as YAML."""
    values = {spec.name: _serialize_value(getattr(settings, spec.name)) for spec in fields(settings)}
    return yaml.safe_dump(values, sort_keys=False)


def _serialize_value(value: Any) -> Any:
    """Convert a dataclass, a factory or a path to types that YAML can represent."""
    if is_dataclass(value) and not isinstance(value, type):
        method_name = get_method_name(value)
        return asdict(value) if method_name is None else {"method": method_name, **asdict(value)}
    if callable(value):
        target = getattr(value, "func", value)  # unwraps a `functools.partial`
        if not hasattr(target, "__qualname__"):
            target = type(target)
        return {"_target_": f"{target.__module__}.{target.__qualname__}", **getattr(value, "keywords", {})}
    return str(value) if isinstance(value, PathLike) else value
