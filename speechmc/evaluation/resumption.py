"""Deciding whether a sweep starts, resumes or is rejected."""

from collections.abc import Callable
from typing import NamedTuple

from speechmc.config.compose import dump_settings
from speechmc.config.evaluation import Evaluation
from speechmc.errors import SettingsError
from speechmc.evaluation import identity
from speechmc.evaluation.corpus import Corpus
from speechmc.evaluation.identity import Config
from speechmc.evaluation.store import SweepHeader, SweepStore
from speechmc.files import write_atomically


class SweepPlan(NamedTuple):
    """What the main process decides for all processes."""

    batch_size: int  # trials
    finished_batches: list[int]
    sampler_overrides: Config  # the defaults of an earlier release, with which the sweep started


def open_sweep(
    store: SweepStore, settings: Evaluation, corpus: Corpus | None, batch_size: int, warn: Callable[[str], None]
) -> SweepPlan:
    """Start a sweep, or resume the stored one. A stored sweep without a finished batch is replaced.

    Args:
        store: The caller holds its lock.
        settings: The requested settings.
        corpus: The corpus that `settings` selects, if any.
        batch_size: The trials per batch of a new sweep.
        warn: Called with each message about reused results.

    Raises:
        SettingsError: If the stored results come from other settings, data, code or models.
    """
    header = store.read_header()
    store.import_legacy_batches()
    finished_batches = store.list_finished_batches()
    fingerprints = identity.compute_fingerprints(settings)
    if not finished_batches:
        store.write_header(SweepHeader(identity.compute_identity(settings, corpus), batch_size, fingerprints))
        _write_config(store, settings)
        return SweepPlan(batch_size, finished_batches=[], sampler_overrides={})
    if header is None:
        raise SettingsError(f"{store.directory} has results but no .sweep/sweep.json; choose a new directory")

    overrides = identity.find_legacy_defaults(header.identity, settings) if header.format_version == 1 else {}
    settings = identity.override_sampler_settings(settings, overrides)
    changes = identity.describe_changes(header.identity, identity.compute_identity(settings, corpus))
    if not changes and header.fingerprints is not None:
        changed_names = [name for name in fingerprints if fingerprints[name] != header.fingerprints.get(name)]
        changes = [f"the code or a file of {name} changed" for name in changed_names]
    if changes:
        raise SettingsError(f"{store.directory} contains another sweep: {'; '.join(changes)}; choose a new directory")
    if header.fingerprints is None and fingerprints:
        warn(f"warning: the stored results have no digest of {', '.join(fingerprints)}, which is assumed unchanged")
        store.write_header(header._replace(fingerprints=fingerprints))
    for name, value in overrides.items():
        warn(f"warning: resuming with sampler.{name}={value}, the default of the version that started this sweep")
    if not (store.directory / "config.yaml").exists():
        _write_config(store, settings)
    return SweepPlan(header.batch_size, finished_batches, overrides)


def describe_reuse(store: SweepStore, batch_count: int) -> str:
    """Say how many of the sweep's `batch_count` batches are stored, and how many of those another release computed."""
    counts = store.count_batches_by_release()
    message = f"reusing {counts.total()} of the {batch_count} batches in {store.directory}"
    other_counts = [f"{count} by version {release}" for release, count in counts.items() if release != store.release]
    if other_counts:
        message += f"; warning: computed by another release, whose results may differ: {', '.join(other_counts)}"
    return message


def _write_config(store: SweepStore, settings: Evaluation) -> None:
    with write_atomically(store.directory / "config.yaml") as temporary_path:
        temporary_path.write_text(dump_settings(settings), "utf-8")
