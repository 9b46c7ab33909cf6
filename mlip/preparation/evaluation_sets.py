"""Load frames that a trained model is evaluated on. They are cleaned and audited, and not split."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from mlip.audit.frames import OF_LABELS, audit_files, audit_outliers
from mlip.audit.summary import conventions_followed, left_out_dipoles, weightless_frames
from mlip.config.schema import DataConfig
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level, accepting, logged, refuse
from mlip.core.text import counted
from mlip.data.cache.build import open_cache
from mlip.data.dataset import NOTHING_KNOWN
from mlip.data.frames import Frames
from mlip.data.reading import found_sources, usable_frames
from mlip.data.sampling import heads
from mlip.data.sampling.cleaning import clean
from mlip.data.sampling.splits import by_source
from mlip.preparation.survey import audit_frames
from mlip.readers.sources import Structures, set_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationSets:
    sets: dict[str, Frames]
    findings: list[Finding]  # about the frames, beyond those that the model's file holds


def load_sets(
    config: DataConfig,
    cutoff: float,
    structures: Structures | None = None,
    known: Conditions = NOTHING_KNOWN,
    needs_labels: bool = True,
) -> EvaluationSets:
    """Return each data file, or list of structures, as a test set for a model with the `known` conditions.

    Frames with no label are kept. The findings are logged, and a failure is refused, unless it concerns labels alone
    and the caller does not use those.
    """
    config = config if needs_labels else replace(config, accept=[*config.accept, *OF_LABELS])
    sources, passed_over = found_sources(config, structures)
    store = open_cache(sources, config, cutoff)
    frames, notes = heads.with_zero_spins_as_singlets(usable_frames(store, sources, config), config, known)
    frames = heads.with_states(frames, known, is_strict=True)
    cleaning = clean(heads.with_unnamed_as(frames, config.head), config)
    frames = cleaning.kept(heads.numbered(cleaning.frames, known), is_test=True)
    heads.check_heads(frames, known, "--head NAME")
    notes += [*cleaning.notes, *weightless_frames([frames]), *left_out_dipoles(frames), *conventions_followed(frames)]
    for note in notes:
        log.info(note)
    if dropped := cleaning.dropped_outliers(cleaning.frames, is_test=True):
        log.warning("data.drop_outliers=all leaves out %s, which mlip inspect lists", counted(dropped, "frame"))
    if not len(frames):
        raise UserError("data.config_type_weights or data.drop_outliers leaves out every frame; change that setting")

    findings = [
        *audit_files(passed_over),
        *audit_outliers(cleaning.outliers.without(np.flatnonzero(cleaning.not_tested)), are_tests=True),
        *audit_frames(cleaning.wanted, sources, config, cutoff, is_trained=True),
        *heads.unseen({"The data": cleaning.frames}, replace(known, states=())),  # the model itself judges the states
    ]
    findings = accepting(findings, config.accept)
    logged(one for one in findings if one.level < Level.FAIL)
    refuse(findings, config.accept)
    sets = zip(set_names(sources), by_source(frames, list(range(len(sources)))), strict=True)
    return EvaluationSets({name: part for name, part in sets if len(part)}, findings)
