"""Mask, weigh and leave out dirty frames, with no change to their files or to their cache."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.core.text import counted, first_few
from mlip.data.frames import Frames
from mlip.data.sampling.groups import scramble
from mlip.data.sampling.outliers import Outliers, find_outliers


@dataclass(frozen=True)
class Cleaning:
    frames: Frames  # all that were read, with their masks and weights
    outliers: Outliers
    # These mark the frames that are left out if they fall in a training or validation set, and if in a test set.
    not_trained: np.ndarray
    not_tested: np.ndarray
    notes: list[str]  # what the masks and weights touched

    @property
    def wanted(self) -> Frames:
        """Return the frames that no setting leaves out of all sets."""
        return self.kept(self.frames, is_test=True)

    def kept(self, part: Frames, is_test: bool = False) -> Frames:
        return part.select(~(self.not_tested if is_test else self.not_trained)[part.rows])

    def dropped_outliers(self, part: Frames, is_test: bool = False) -> int:
        dropped = part.rows[(self.not_tested if is_test else self.not_trained)[part.rows]]
        return int(np.isin(dropped, self.outliers.frames.rows).sum())


def clean(frames: Frames, config: DataConfig) -> Cleaning:
    """Apply the masks and weights of `config` to a whole cache, and mark the frames that it leaves out."""
    notes, unwanted = [], np.zeros(len(frames), bool)
    for mask in (_mask_fixed_atoms, _mask_zero_stress):
        if masked := mask(frames, config):
            frames, note = masked
            notes.append(note)
    if config.config_type_weights:
        factors, note = _type_factors(frames, config.config_type_weights)
        hashes = _rehashed(frames, factors != 1, factors.view(np.uint64))
        frames, unwanted = frames.changed({"weight": frames.weights * factors, "content_hash": hashes}), factors == 0
        notes.append(note)
    if config.head_weights:
        is_zero = [config.head_weights.get(name) == 0 for name in frames.heads]
        unwanted = unwanted | np.array(is_zero)[frames.column("head")]
    if not config.use_lone_atoms:
        unwanted = unwanted | frames.column("lone")
        notes.append(f"data.use_lone_atoms=false leaves out {counted(int(frames.column('lone').sum()), 'lone atom')}")
    outliers = find_outliers(frames.select(~unwanted))
    or_outlier = unwanted.copy()
    or_outlier[outliers.frames.rows] = True
    not_trained = unwanted if config.drop_outliers == "false" else or_outlier
    not_tested = or_outlier if config.drop_outliers == "all" else unwanted
    return Cleaning(frames, outliers, not_trained, not_tested, notes)


def _mask_fixed_atoms(frames: Frames, config: DataConfig) -> tuple[Frames, str] | None:
    """Mask the zeros that some tools write for the forces on fixed atoms, or all such forces if the user asks."""
    is_masked = frames.column("zeroed") & ("fixed_zeros" not in config.accept) | config.mask_fixed_atoms
    if not is_masked.any():
        return None
    fixed = frames.column("fixed_atoms") * is_masked
    columns = {
        "fixed_atoms": fixed,
        "has_forces": frames.has("forces") & (fixed < frames.sizes),
        "force_squares": np.where(is_masked, frames.column("free_force_squares"), frames.column("force_squares")),
        "force_max": np.where(is_masked, frames.column("free_force_max"), frames.column("force_max")),
        "content_hash": _rehashed(frames, fixed > 0, frames.column("fixed_hash")),
    }
    atoms = f"{counted(int(fixed.sum()), 'fixed atom')} in {counted(int((fixed > 0).sum()), 'frame')}"
    how = "data.mask_fixed_atoms=true masks" if config.mask_fixed_atoms else "Masked the zeros that stand for"
    return frames.changed(columns, masks_fixed=True), f"{how} the forces on {atoms}"


def _mask_zero_stress(frames: Frames, config: DataConfig) -> tuple[Frames, str] | None:
    """Mask a stress of six exact zeros. No calculation gives that to atoms that touch, so it is a placeholder."""
    is_zero = frames.has("stress") & ~frames.column("stress").any(axis=1) & (frames.pairs > 0)
    if "zero_stress" in config.accept or not is_zero.any():
        return None
    hashes = _rehashed(frames, is_zero, np.ones(len(frames), np.uint64))
    masked = frames.changed({"has_stress": frames.has("stress") & ~is_zero, "content_hash": hashes})
    return masked, f"Masked a stress of exactly zero in {counted(int(is_zero.sum()), 'frame')}"


def _type_factors(frames: Frames, weights: Mapping[str, float]) -> tuple[np.ndarray, str]:
    """Return each frame's weight by its config_type, and a note of how many frames have which."""
    names, types = frames.config_types()
    if unknown := [name for name in weights if name not in names]:
        present = first_few(sorted(name for name in names if name is not None), 20)
        hint = f"choose among {present}" if present else "no frame has that key, so leave the setting out"
        raise UserError(f"data.config_type_weights: no frame has config_type={unknown[0]}; {hint}")
    counts, entries = dict(zip(names, np.bincount(types).tolist(), strict=True)), []
    for name, weight in weights.items():
        touched = f"{counted(counts[name], 'frame')} of {name}"
        entries.append(f"weighs {touched} by {weight:g}" if weight else f"leaves {touched} out of all sets")
    factors = np.array([1.0 if name is None else weights.get(name, 1.0) for name in names])[types]
    return factors, f"data.config_type_weights {', '.join(entries)}"


def _rehashed(frames: Frames, touched: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return content hashes that differ for the `touched` frames, so that a resume and other ranks notice a change."""
    hashes = frames.column("content_hash")
    return np.where(touched, scramble(hashes ^ scramble(change)), hashes)
