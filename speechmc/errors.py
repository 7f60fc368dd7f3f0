"""User-facing exceptions. Each message is one line that names the cause."""


class SpeechMCError(Exception):
    """Base class of every error that speechmc raises deliberately."""


class AudioError(SpeechMCError, ValueError):
    """A recording cannot be read or used."""


class LibraryError(SpeechMCError):
    """A speaker library is missing or damaged, or lacks a requested speaker or model."""


class SettingsError(SpeechMCError, ValueError):
    """An argument, a setting or a table is invalid."""


class SetupError(SpeechMCError):
    """The installation or the machine does not support the requested operation."""
