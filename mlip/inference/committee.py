"""Use several models as one: their mean, and how far they disagree."""

import functools
import operator
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np
import torch

from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.outputs import Results
from mlip.inference.engine import Capabilities, Engine, System

ZERO_GAP = 0.1  # eV/atom: members whose energies lie closer may have one zero, and differ by their errors
SPREADS = {"energy_std": "energy", "forces_std": "forces"}  # standard deviations, with no Bessel correction


def shared_conditions(each: Sequence[Conditions]) -> Conditions:
    """Return the heads that all members share, and the states of the member that has most.

    A member whose only head has a name that the others do not know serves for any.
    """
    several = [one.heads for one in each if len(one.heads) > 1] or [max((one.heads for one in each), key=len)]
    several += [one.heads for one in each if set(one.heads) & set(several[0])]
    heads = tuple(name for name in several[0] if all(name in others for others in several))
    if several[0] and not heads:
        raise UserError("the models have no head in common, so they cannot be a committee")
    return replace(max(each, key=lambda one: len(one.states)), heads=heads)


class Committee:
    """Gives the mean of its members, which may differ in cutoff: each ignores the pairs beyond its own."""

    def __init__(self, members: Sequence[Engine]) -> None:
        self.members, each = members, [member.capabilities for member in members]
        conditions = shared_conditions([one.conditions for one in each])
        # Each member's own index for each of the committee's heads.
        self._heads = [
            [own.index(name) if len(own) > 1 else 0 for name in conditions.heads] or [0]
            for own in (one.conditions.heads for one in each)
        ]
        self._offsets = [
            one.offsets and one.offsets.of_heads(heads) for one, heads in zip(each, self._heads, strict=True)
        ]
        self.capabilities = Capabilities(
            elements=tuple(sorted(set.intersection(*(set(one.elements) for one in each)))),
            reach=functools.reduce(operator.or_, (one.reach for one in each)),
            outputs=frozenset.intersection(*(one.outputs for one in each)).union(SPREADS) - {"descriptors"},
            conditions=conditions,
            extras=max((one.extras for one in each), key=len),
            device=each[0].device,
            files=tuple(file for one in each for file in one.files),
            offsets=self._offsets[0],
        )
        # The elements whose energy zeros have not yet been compared.
        self._unchecked = set(self.capabilities.elements if all(self._offsets) else ())

    def compute(self, system: System, outputs: Set[str]) -> Results:
        asked = outputs - SPREADS.keys() | {SPREADS[name] for name in outputs & SPREADS.keys()}
        each = [member.compute(self._for_member(n, system), asked) for n, member in enumerate(self.members)]
        shared = [name for name in each[0] if all(name in other for other in each)]
        stacked = {name: torch.from_numpy(np.array([one[name] for one in each], float)) for name in shared}
        if self._unchecked and "energy" in stacked:
            self._check_zeros(system, stacked["energy"].numpy())
        spreads = {name: stacked[of].std(0, correction=0).numpy() for name, of in SPREADS.items() if of in stacked}
        return {name: values.mean(0).numpy() for name, values in stacked.items()} | spreads

    def _for_member(self, member: int, system: System) -> System:
        batch, heads = system.batch, self._heads[member]
        if batch.head is None or heads == list(range(len(heads))):
            return system
        return System(replace(batch, head=torch.tensor(heads)[batch.head]), system.may_be_chunked)

    def _check_zeros(self, system: System, energies: np.ndarray) -> None:
        """Refuse members whose `energies` [members, frames] lie apart by just what their reference energies do.

        Neither gap alone shows another zero: a network makes up for its references, and errs far from its data.
        """
        batch, files = system.batch, self.capabilities.files
        numbers, frame_of_atom, sizes = batch.numbers.numpy(), batch.frame_of_atom.numpy(), batch.sizes.numpy()
        is_new = np.isin(numbers, [*self._unchecked])
        judged = (np.bincount(frame_of_atom, is_new, len(sizes)) > 0) & (batch.weight.numpy() > 0)
        offsets = np.array([one.of_frames(batch) for one in self._offsets if one])
        expected, found = ((each - each[0])[:, judged] / sizes[judged] for each in (offsets, energies))
        is_shifted = (abs(expected) > ZERO_GAP) & (abs(found - expected) < abs(expected) / 4)
        for file, shifted, gaps in zip(files, is_shifted, found, strict=True):
            if 2 * shifted.sum() > len(shifted):
                raise UserError(
                    f"the energies of {file.path} lie {np.median(gaps[shifted]):+.3g} eV/atom from those of "
                    f"{files[0].path}, as their reference energies do, so the two have different energy zeros "
                    "and cannot be a committee. Train them on data of one zero, or fine-tune one on the other's data"
                )
        self._unchecked -= set(numbers[judged[frame_of_atom]].tolist())
