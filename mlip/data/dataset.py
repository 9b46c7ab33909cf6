"""From a path to training, validation and test frames."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlip.audit import frames as audit
from mlip.audit.plausibility.labels import audit_labels
from mlip.audit.summary import (
    conventions_followed,
    left_out_dipoles,
    weightless_frames,
)
from mlip.config.schema import OFF, DataConfig
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level, accepting, logged, refuse
from mlip.core.quantities import FORMS
from mlip.core.text import counted, first_few, symbols
from mlip.data.cache.build import PATIENCE, open_cache
from mlip.data.cache.identity import cache_root
from mlip.data.cache.store import Store
from mlip.data.frames import Frames
from mlip.data.mixture import Mixture
from mlip.data.sampling.cleaning import clean
from mlip.data.sampling.heads import (
    check_head_weights,
    check_heads,
    conditions_of,
    default_head_weights,
    foreign_lone_atoms,
    head_of_unnamed,
    numbered,
    unseen,
    with_head_names,
    with_states,
    with_unnamed_as,
    with_zero_spins_as_singlets,
)
from mlip.data.sampling.outliers import Outliers
from mlip.data.sampling.splits import Splits, by_source, split_frames
from mlip.data.statistics import Statistics, compute_statistics
from mlip.readers.conventions import DEFAULTS, is_in_scope
from mlip.readers.discovery.files import find_sources
from mlip.readers.discovery.recognition import PassedOver
from mlip.readers.sources import Source, Structures, set_names, sources_in_memory

logger = logging.getLogger(__name__)

NOTHING_KNOWN = Conditions()


@dataclass(frozen=True)
class Dataset(Splits):
    frames: Frames  # all that were read
    statistics: Statistics  # of the training frames
    sources: list[Source]
    passed_over: dict[str, str]  # file: reason
    keys: dict[str, list[str]]  # for each label and unit, the keys or units used, commonest first
    findings: list[Finding]
    outliers: Outliers  # whether they were left out or not
    config: DataConfig  # with `head` and `head_weights` filled in
    conditions: Conditions  # those known beforehand and those of the training frames, by which all heads are numbered
    replay: "Dataset | None" = None

    @cached_property
    def mixed(self) -> Frames:
        """The training frames, and after them any that are replayed."""
        return Mixture([self.train, self.replay.train]) if self.replay else self.train

    @property
    def warnings(self) -> list[str]:
        return list(map(str, self.findings))

    @property
    def fingerprint(self) -> str:
        return f"{self.train.fingerprint}-{self.valid.fingerprint}"

    @property
    def conditions_fingerprint(self) -> str:
        return f"{self.train.conditions_fingerprint}-{self.valid.conditions_fingerprint}"

    @property
    def head_weights(self) -> list[float]:
        """Return how often an epoch draws a frame of each head."""
        return [(self.config.head_weights or {}).get(name, 1.0) for name in self.train.heads]


def load_dataset(
    config: DataConfig,
    cutoff: float,
    known_elements: Iterable[int] = (),
    structures: Structures | None = None,
    patience: float = PATIENCE,
    known: Conditions = NOTHING_KNOWN,
) -> Dataset:
    """The data for a training run, from `structures` or else from `config.path`.

    `known_elements` and the `known` conditions, those of a model to start from, need no training frames. `patience` is
    `open_cache`'s.
    """
    return ready_to_train(survey_dataset(config, cutoff, structures, patience, known=known), known_elements)


def ready_to_train(dataset: Dataset, known_elements: Iterable[int] = (), is_resumed: bool = False) -> Dataset:
    """Log the findings, and refuse what is wrong. A run that has begun goes on, and its verdict fails instead."""
    _stop_at_failures(dataset.findings, dataset.config, is_resumed)
    check_trainable(dataset, known_elements)
    return dataset


def survey_dataset(
    config: DataConfig,
    cutoff: float,
    structures: Structures | None = None,
    patience: float = PATIENCE,
    known: Conditions = NOTHING_KNOWN,
) -> Dataset:
    """Like `load_dataset`, but silent, and content with data that is readable and cannot be trained on."""
    sources, passed_over = found_sources(config, structures)
    return survey_store(open_cache(sources, config, cutoff, patience), sources, passed_over, config, cutoff, known)


def survey_store(
    store: Store,
    sources: list[Source],
    passed_over: dict[str, PassedOver],
    config: DataConfig,
    cutoff: float,
    known: Conditions,
) -> Dataset:
    frames, notes = with_zero_spins_as_singlets(_frames_of(store, sources, config), config, known)
    frames = with_states(frames, known)
    config = replace(config, head=config.head or head_of_unnamed(frames, sources, known))
    cleaning = clean(with_unnamed_as(frames, config.head), config)
    frames, splits = cleaning.frames, split_frames(cleaning, sources, config)
    if len(splits.unlabelled) == len(frames):
        if record := next((one for one in store.manifest["sources"] if one["unused"]), None):
            raise UserError(f"no frame has a label. {record['name']}: {next(iter(record['unused']))}")
        raise UserError(
            f"{config.path or 'frames'}: no frame has an energy, forces or a stress. {keys_present(frames)}; "
            "name the labels with data.energy_key and data.forces_key"
        )
    of_frames = _audit_frames(cleaning.wanted, sources, config, cutoff)
    conditions = conditions_of(splits.train, known)
    check_head_weights(frames, config)
    config = replace(config, head_weights=config.head_weights or default_head_weights(splits.train))
    strangers = list(unseen({"valid": splits.valid, **splits.tests}, conditions))
    frames = numbered(frames, conditions)
    splits = replace(Splits(**splits.taken_from(frames)), notes=[*notes, *splits.notes])
    statistics = compute_statistics(splits.train, splits.isolated, conditions)
    keys = keys_used(frames)
    kept = cleaning.outliers.without(np.concatenate([splits.left_out.rows, splits.unlabelled.rows]))
    are_tests = not np.isin(kept.frames.rows, np.concatenate([splits.train.rows, splits.valid.rows])).any()
    # In a wrong unit, any frame is an outlier and any lone atom is off.
    is_misread = any(one.level == Level.FAIL for one in of_frames)
    findings = [
        *audit.audit_files(passed_over),
        *(() if is_misread else audit.audit_outliers(kept, are_tests)),
        *of_frames,
        *audit.audit_splits(splits, config),
        *(() if is_misread else audit.audit_lone_atoms(splits)),
        *strangers,
        *foreign_lone_atoms(splits.isolated, conditions),
    ]
    reasons = {name: why.reason for name, why in passed_over.items()}
    found = sources, reasons, keys, accepting(findings, config.accept), cleaning.outliers
    return Dataset(frames, statistics, *found, config, conditions, **vars(splits))


def load_sets(
    config: DataConfig,
    cutoff: float,
    structures: Structures | None = None,
    patience: float = PATIENCE,
    known: Conditions = NOTHING_KNOWN,
    found: list[Finding] | None = None,
) -> dict[str, Frames]:
    """Every data file, or list of structures, as a set of its own, with or without labels.

    All are test sets, for a model with the `known` conditions. The findings are added to `found`, if it is given.
    """
    sources, passed_over = found_sources(config, structures)
    store = open_cache(sources, config, cutoff, patience)
    frames, notes = with_zero_spins_as_singlets(_frames_of(store, sources, config), config, known)
    frames = with_states(frames, known, is_strict=True)
    cleaning = clean(with_unnamed_as(frames, config.head), config)
    frames = cleaning.kept(numbered(cleaning.frames, known), is_test=True)
    check_heads(frames, known, "--head NAME")
    for note in [
        *notes,
        *cleaning.notes,
        *weightless_frames([frames]),
        *left_out_dipoles(frames),
        *conventions_followed(frames),
    ]:
        logger.info(note)
    if dropped := cleaning.dropped_outliers(cleaning.frames, is_test=True):
        logger.warning("data.drop_outliers=all leaves out %s, which mlip inspect lists", counted(dropped, "frame"))
    if not len(frames):
        raise UserError("data.config_type_weights or data.drop_outliers leaves out every frame; change that setting")
    outliers = audit.audit_outliers(cleaning.outliers.without(np.flatnonzero(cleaning.not_tested)), are_tests=True)
    findings = [
        *audit.audit_files(passed_over),
        *outliers,
        *_audit_frames(cleaning.wanted, sources, config, cutoff),
        *unseen({"The data": cleaning.frames}, replace(known, states=())),  # the model itself judges the states
    ]
    # A trained model's cutoff cannot be changed, and its errors show what it misses.
    findings = [replace(one, level=Level.NOTE, mend=()) if one.name == "short_cutoff" else one for one in findings]
    _stop_at_failures(findings := accepting(findings, config.accept), config)
    if found is not None:
        found += findings
    sets = zip(set_names(sources), by_source(frames, list(range(len(sources)))), strict=True)
    return {name: part for name, part in sets if len(part)}


def check_trainable(dataset: Dataset, known_elements: Iterable[int] = ()) -> None:
    if not (dataset.train.weights > 0).any():
        if len(dataset.left_out):
            raise UserError(f"there is nothing to train on: {'; '.join(dataset.notes)}. Leave fewer frames out")
        raise UserError(
            "there is nothing to train on: every frame is in a file named val* or test*, is a lone atom, "
            "or has no label or no weight. Add a training file, or give --datadir a single file to have it split"
        )
    if (size := dataset.config.train_size) and size > len(dataset.train):
        raise UserError(
            f"data.train_size={size}, but there are only {len(dataset.train):,} frames to train on; lower it"
        )
    known = sorted({*dataset.train.elements, *known_elements})
    for frames in (dataset.valid, *dataset.tests.values()):
        check_heads(frames, dataset.conditions, "data.head=NAME")
        if unknown := sorted(set(frames.elements) - set(known)):
            first = int(frames.composition()[:, unknown].sum(axis=1).nonzero()[0][0])
            mend = "Train on such frames too, or remove them"
            if set(unknown) & set(dataset.left_out.elements):
                mend = f"Such frames were left out ({'; '.join(dataset.notes)}), so leave fewer out"
            raise UserError(
                f"{symbols(unknown)} occurs in validation or test frames, first in {frames.origin(first)}, but in no "
                f"training frame; the elements known are {symbols(known)}. {mend}"
            )


def keys_used(frames: Frames) -> dict[str, list[str]]:
    """For each label and unit, what the files behind these frames used, commonest first."""
    used: Counter[str] = Counter()
    for record in frames.store.manifest["sources"]:
        used.update(record["used"])
    pairs = [entry.split("=", 1) for entry, _ in used.most_common()]
    return {name: [key for label, key in pairs if label == name] for name in (*FORMS, "energy_unit", "length_unit")}


def found_sources(
    config: DataConfig, structures: Structures | None, earlier_scan: bool = False
) -> tuple[list[Source], dict[str, PassedOver]]:
    if structures is not None:
        return sources_in_memory(structures), {}
    return find_sources(config.path, earlier_scan, digests=cache_root(config) / ".digests")


def _audit_frames(frames: Frames, sources: list[Source], config: DataConfig, cutoff: float) -> list[Finding]:
    keys = keys_used(frames)
    of_units = list(audit.audit_headers(frames, sources, config))
    if not of_units or "header_units" in config.accept:
        of_units += audit_labels(frames, sources, config)
    is_misread = any(one.name == "length_unit" and one.name not in config.accept for one in of_units)
    findings = [
        *audit.audit_predictions(sources, config),
        *audit.audit_reading(frames),
        *audit.audit_keys(frames, keys),
        *audit.audit_functionals(frames, sources),
        *audit.audit_spins(frames, keys),
        *audit.audit_charges(frames),
        *of_units,
        *(() if is_misread else audit.audit_cutoff(frames, cutoff)),
    ]
    return accepting(findings, config.accept)


def _stop_at_failures(findings: list[Finding], config: DataConfig, only_logs: bool = False) -> None:
    logged(one for one in findings if only_logs or one.level < Level.FAIL)
    if not only_logs:
        refuse(findings, config.accept)


def _frames_of(store: Store, sources: list[Source], config: DataConfig) -> Frames:
    frames = Frames(store)
    records = frames.store.manifest["sources"]
    if not len(frames):
        if record := next((record for record in records if record["examples"]), None):
            frame, reason = record["examples"][0]
            raise UserError(f"every frame is invalid, such as {record['name']} frame {frame}: {reason}")
        raise UserError(f"no file gives a frame. {records[0]['name']}: {next(iter(records[0]['unused']))}")
    used = keys_used(frames)
    for form, quantity in FORMS.items() if config.keys_must_occur else ():
        key = config.key(form)
        # A stress key is not used on molecules, nor a dipole's on crystals, and that is no mistake.
        may_not_apply = quantity.needs_volume or quantity.needs_isolation
        harmless = may_not_apply and any(key in record["present"] for record in records)
        if key and not used[form] and not harmless and not (quantity.is_optional and key == OFF):
            raise UserError(f"data.{form}_key={key}: no frame has its {form} there. {keys_present(frames)}")
    if config.keys_must_occur:
        _check_scopes(frames, config)
    return with_head_names(frames, sources, config)


def _check_scopes(frames: Frames, config: DataConfig) -> None:
    """Refuse a scope that names no frame, since its setting would be lost in silence."""
    scopes = [(key, scope) for key in DEFAULTS if isinstance(value := getattr(config, key), dict) for scope in value]
    files, kinds = frames.store.names, frames.config_types()[0] if scopes else []
    for key, scope in scopes:
        if not any(is_in_scope(scope, file, kind) for file in files for kind in kinds):
            names = first_few([*files[:10], *filter(None, kinds)], 20)
            raise UserError(f"data.{key}: no file, folder or config_type is named {scope}; there are {names}")


def keys_present(frames: Frames) -> str:
    present = sorted({key for record in frames.store.manifest["sources"] for key in record["present"]})
    return f"The keys present are {', '.join(key[:60] for key in present[:60]) or 'none'}"
