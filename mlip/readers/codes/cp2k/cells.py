"""Build a cell from its lengths and angles, which CP2K prints more often than its vectors, and with more digits.

They leave open how the cell is turned against the atoms, so each function takes a cell that is nearly right.
"""

import numpy as np


def metric_of(lengths: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the dot products of the cell's vectors, `[3, 3]`. `angles` are α, β and γ in degrees."""
    bc, ac, ab = np.cos(np.radians(angles)).round(15)
    return np.outer(lengths, lengths) * np.array([[1, ab, ac], [ab, 1, bc], [ac, bc, 1]])


def strained(cell: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Return `cell` under the strain without rotation that gives it `metric`, as in one step of a barostat."""
    if not (_is_sound(metric) and _is_sound(cell @ cell.T)):
        return np.full((3, 3), np.nan)
    inverse = np.linalg.inv(cell)
    squares, axes = np.linalg.eigh(inverse @ metric @ inverse.T)
    return cell @ (axes * np.sqrt(squares)) @ axes.T


def refined(rounded: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Return the cell behind rounded vectors, exactly for CP2K's usual one, with a along x and b in the xy plane."""
    is_usual = not np.triu(rounded, 1).any() and (rounded.diagonal() > 0).all()
    return np.linalg.cholesky(metric) if is_usual and _is_sound(metric) else strained(rounded, metric)


def _is_sound(metric: np.ndarray) -> bool:
    return bool(np.isfinite(metric).all() and np.linalg.eigvalsh(metric)[0] > 1e-6)
