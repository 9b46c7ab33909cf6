"""The data of an earlier run, which may have begun under a release that read its files differently."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from mlip.config.schema import DataConfig
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.data.cache.build import PATIENCE, open_cache
from mlip.data.cache.earlier import earlier_stores
from mlip.data.cache.store import Store
from mlip.data.dataset import NOTHING_KNOWN, Dataset, found_sources, survey_dataset, survey_store
from mlip.readers.formats import FIRST_FORMATS
from mlip.readers.raw import Format
from mlip.readers.sources import Source

_OTHER_FILES = "The run keeps the files that it began with; a new run would read others, as mlip inspect shows"
_OLD_CACHE = (
    "This release reads the run's files differently, so the run keeps the frames that it began with, from its old "
    "cache {}. Some of them may have been misread: mlip inspect shows what a new run would read"
)


def survey_again(
    config: DataConfig,
    cutoff: float,
    is_same: Callable[[Dataset], bool],
    patience: float = PATIENCE,
    known: Conditions = NOTHING_KNOWN,
) -> Dataset:
    """The data as it reads today, unless only an earlier way of reading it gives the run's frames."""

    def as_read_then() -> Dataset | None:
        for sources, store, finding in _earlier_readings(config, cutoff, patience):
            with contextlib.suppress(UserError):
                if is_same(dataset := survey_store(store, sources, {}, config, cutoff, known)):
                    return replace(dataset, findings=[finding, *dataset.findings])
        return None

    try:
        dataset = survey_dataset(config, cutoff, None, patience, known=known)
    except UserError:
        if earlier := as_read_then():
            return earlier
        raise
    return dataset if is_same(dataset) else as_read_then() or dataset


def survey_for_model(config: DataConfig, cutoff: float, is_same: Callable[[Dataset], bool], own: Conditions) -> Dataset:
    """Return the data of a model with the `own` conditions, if possible with no head or state that it lacks.

    Its fingerprints leave those out, and a later release may find a charge or a functional that its run did not read.
    """

    def is_as_trained(dataset: Dataset) -> bool:
        return is_same(dataset) and (not own.heads or dataset.conditions == own)

    return survey_again(config, cutoff, is_as_trained, known=own)


def _earlier_readings(
    config: DataConfig, cutoff: float, patience: float
) -> Iterator[tuple[list[Source], Store, Finding]]:
    """Each with its warning. First the earlier choices of files, which need no old cache."""
    for earlier_scan in (False, True):
        with contextlib.suppress(UserError):
            found = found_sources(config, None, earlier_scan)[0]
            if sources := [source for source in found if source.format.name in FIRST_FORMATS]:
                store = open_cache(sources, config, cutoff, patience)
                yield sources, store, Finding(Level.NOTE, _OTHER_FILES, name="old_files")
    for store in earlier_stores(config, cutoff):
        sources = [_cached_source(Path(store.manifest["path"]), name) for name in store.names]
        yield sources, store, Finding(Level.CAUTION, _OLD_CACHE.format(store.folder), name="old_reading")


def _cached_source(root: Path, name: str) -> Source:
    """It is never read. Whether it is a folder bears on the names of sets and heads."""
    path = root / name if (root / name).exists() else root
    return Source(str(path), name, Format("cached", "a cache", iter, marker="." if path.is_dir() else ""))
