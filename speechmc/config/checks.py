"""Dataclass fields with a declared range or set of choices, and their validation."""

from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from speechmc.errors import SettingsError

ValueT = TypeVar("ValueT")


def bounded_field(default: ValueT, minimum: float, maximum: float) -> ValueT:
    """Declare a number from `minimum` to `maximum` inclusive. It must be an integer if `default` is one."""
    return field(default=default, metadata={"range": (minimum, maximum)})


def optional_field(minimum: ValueT, maximum: ValueT) -> ValueT | None:
    """Declare None, the default, or a number from `minimum` to `maximum`. It must be an integer if `minimum` is one."""
    return field(default=None, metadata={"range": (minimum, maximum)})


def choice_field(default: str, *alternatives: str) -> str:
    """Declare a string that must be `default` or one of `alternatives`."""
    return field(default=default, metadata={"choices": (default, *alternatives)})


@dataclass(kw_only=True)
class ValidatedSettings:
    """Base class of settings. It validates every declared range and set of choices on construction."""

    group: ClassVar[str] = ""  # the prefix of these settings in an override

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if "range" in spec.metadata:
                self._check_range(spec, value)
            choices = spec.metadata.get("choices")
            if choices is not None and value not in choices:
                self.raise_invalid_value(spec.name, f"one of {', '.join(choices)}", value)

    def _check_range(self, spec: Field[Any], value: Any) -> None:
        minimum, maximum = spec.metadata["range"]
        if value is None and spec.default is None:
            return
        requires_integer = isinstance(minimum if spec.default is None else spec.default, int)
        has_valid_type = isinstance(value, int if requires_integer else int | float) and not isinstance(value, bool)
        if not has_valid_type or not minimum <= value <= maximum:
            type_name = "an integer" if requires_integer else "a number"
            self.raise_invalid_value(spec.name, f"{type_name} from {minimum:,} to {maximum:,}", value)

    def raise_invalid_value(self, name: str, expected: str, value: Any) -> None:
        """Raise a `SettingsError` that says that the setting `name` must be `expected`, and not `value`."""
        raise SettingsError(f"{self.group}{name} must be {expected}, not {value!r}")
