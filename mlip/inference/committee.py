"""One or more models used as one: their mean, and how far they disagree."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms

from mlip.core.conditions import Conditions, State
from mlip.core.errors import UserError
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.core.quantities import in_voigt_order
from mlip.core.text import symbols
from mlip.graph.batch import Batch
from mlip.graph.padding import padded
from mlip.inference.chunks import atoms_in_piece, in_pieces
from mlip.inference.native.kernel import Tabulated, load_kernel
from mlip.inference.native.tables import MOST_ELEMENTS, can_tabulate
from mlip.inference.states import is_learned, never_seen, stated
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.geometry import constant
from mlip.models.potential import Prediction
from mlip.models.uncertainty import ENERGY_UNCERTAINTY, FORCES_UNCERTAINTY, features_of
from mlip.system.devices import choose_device
from mlip.system.torch_state import full_precision, ordinary_torch

log = logging.getLogger(__name__)

WORTH_A_TABLE = 100  # atoms, where a model has so many elements that each structure may need a table of its own
ZERO_GAP = 0.1  # eV/atom: members whose energies lie closer may have one zero, and differ by their errors
# The mend for a model that is already trained, and runs out of memory.
SMALLER_MODEL = "use a model with a smaller model.width or model.cutoff, or find more memory"


def model_files(models: Any) -> list[ModelFile]:
    """Of one model or of several, each a path, a `Model` or a `ModelFile`."""
    listed = [models] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if not listed:
        raise UserError("the list of models is empty; give a model file, a run folder or a checkpoint folder")
    files = [getattr(model, "_file", model) for model in listed]
    return [file if isinstance(file, ModelFile) else read_model(file) for file in files]


def shared_conditions(files: Sequence[ModelFile]) -> Conditions:
    """Return the states of the member with the most, and the heads that all have.

    A member whose only head has a name that the others do not know serves for any.
    """
    each = [file.spec.conditions for file in files]
    several = [one.heads for one in each if len(one.heads) > 1] or [max((one.heads for one in each), key=len)]
    several += [one.heads for one in each if set(one.heads) & set(several[0])]
    heads = tuple(name for name in several[0] if all(name in others for others in several))
    if several[0] and not heads:
        raise UserError("the models have no head in common, so they cannot be a committee")
    return dataclasses.replace(max(each, key=lambda one: len(one.states)), heads=heads)


class Committee:
    """Members may differ in architecture and cutoff: a model ignores the pairs beyond its own.

    With `uncertainty`, the results also hold that of the forces and of the energy: the mean of the members' own.
    """

    @ordinary_torch()
    def __init__(self, models: Any, device: object, dtype: object, uncertainty: bool = False) -> None:
        self.precision, self.device = str(dtype).removeprefix("torch."), choose_device(str(device))
        if self.precision not in ("float32", "float64"):
            raise UserError(f"dtype={dtype!r} is not possible; allowed: 'float32', 'float64'")
        self.files = model_files(models)
        self.members = [file.potential(self.precision, self.device) for file in self.files]
        self.cutoff = max(file.spec.cutoff for file in self.files)
        self.elements = sorted(set.intersection(*(set(file.spec.elements) for file in self.files)))
        self.conditions = shared_conditions(self.files)
        self.extras = max((file.spec.extras for file in self.files), key=len)
        self._has_warned = False
        self._unchecked = set(self.elements)  # those whose energy zeros `_check_zeros` has not yet compared
        is_plain = (len(self.files), self.precision, self.device.type) == (1, "float32", "cpu")
        self._can_tabulate = is_plain and can_tabulate(self.files[0].spec)
        self._tables: dict[tuple[Any, ...], Tabulated] = {}
        self.gives_uncertainty = bool(uncertainty)
        for file, member in zip(self.files, self.members, strict=True):
            member.gives_virials, member.gives_descriptors = True, self.gives_uncertainty
            if uncertainty:
                file.needed_uncertainty()

    def __getstate__(self) -> tuple[Any, ...]:
        """Return what a copy is built from. A loaded kernel or a compiled graph belongs to its process."""
        return self.files, self.device, self.precision, self.gives_uncertainty, self.is_compiled

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, is_compiled = state
        Committee.__init__(self, *arguments)
        if is_compiled:
            self.compile()

    @ordinary_torch()
    def compile(self) -> None:
        """Unless the model runs from tables, which are faster."""
        if not (self._can_tabulate and len(self.elements) <= MOST_ELEMENTS and load_kernel(self.files[0])):
            for member in self.members:
                member.try_compiling()

    def tabulated(self, elements: Sequence[int], atoms: int, head: int, state: State) -> Tabulated | None:
        """The model's fast form for a structure of these `elements`, in rising order, if it has one."""
        elements, least = (self.elements, 2) if len(self.elements) <= MOST_ELEMENTS else (elements, WORTH_A_TABLE)
        if not self._can_tabulate or atoms < least or len(elements) > MOST_ELEMENTS:
            return None
        key = tuple(elements), head, state
        if key not in self._tables and (kernel := load_kernel(self.files[0])):
            self._tables = dict(list(self._tables.items())[-3:]) | {key: Tabulated(self.files[0], kernel, *key)}
        return self._tables.get(key)

    def own_heads(self, member: int) -> tuple[int, ...]:
        """A member's index for each of the committee's heads."""
        own = self.files[member].spec.conditions.heads
        return tuple(own.index(name) if len(own) > 1 else 0 for name in self.conditions.heads) or (0,)

    def state_of(self, atoms: Atoms, place: str) -> State:
        """Return the state that its `info` asks for, unless a member cannot answer for that."""
        try:
            given = [stated(file, atoms) for file in self.files]
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        charge, spin = (next((one for one in values if one is not None), None) for values in zip(*given, strict=True))
        conditions = self.conditions
        for lone in sorted(conditions.lone_atoms, key=lambda lone: lone.energy) if len(atoms) == 1 else ():
            if lone.element == atoms.numbers[0] and lone.charge == (charge or 0) and spin in (None, lone.spin):
                return State(lone.charge, lone.spin)
        if (state := conditions.completed(charge, spin)) is None:
            fault = 'needs info["charge"] and info["spin"], the multiplicity 2S+1'
            raise UserError(f"{place} {fault}; the model has seen the states {conditions.listed_states}")
        for file in self.files:
            if not is_learned(file, state, int(atoms.numbers.sum()), len(atoms) == 1):
                raise never_seen(file, place, state, "give no charge and spin if they mean something else")
        if not (conditions.states or state == State() or self._has_warned):
            log.warning("%s has %s, and the model's file is too old to say whether its data had that", place, state)
            self._has_warned = True
        return state

    def prepared(self, batch: Batch, head: int, states: Sequence[State]) -> Batch:
        """A batch on the CPU, with what the members need beside its structures."""
        return batch.under(head, np.reshape(states, (-1, 2))) if self.extras else batch

    def check_elements(self, numbers: Iterable[int], place: str) -> None:
        if unknown := symbols(sorted(set(numbers) - set(self.elements))):
            raise UserError(f"{place} has {unknown}, which the model does not know; it knows {symbols(self.elements)}")

    @full_precision()
    def __call__(self, batch: Batch) -> Prediction:
        """Of several models, also `energy_std` and `forces_std`: standard deviations with no Bessel correction."""
        first, *others = (self._of_member(n, self._for_member(n, batch)) for n in range(len(self.members)))
        if not others:
            return first
        shared = [name for name in first if all(name in other for other in others)]
        stacked = {name: torch.stack([one[name] for one in (first, *others)]).double() for name in shared}
        if self._unchecked:
            self._check_zeros(batch, stacked["energy"])
        spreads = {f"{name}_std": stacked[name].std(0, correction=0) for name in ("energy", "forces")}
        return {name: values.mean(0) for name, values in stacked.items()} | spreads

    def _check_zeros(self, batch: Batch, energies: torch.Tensor) -> None:
        """Refuse members whose `energies` [members, frames] lie apart by just what their reference energies do.

        Neither gap alone shows another zero: a network makes up for its references, and errs far from its data.
        """
        is_new = torch.isin(batch.numbers, torch.tensor([*self._unchecked], device=energies.device))
        judged = (batch.sum_by_frame(is_new.double()) > 0) & (batch.weight > 0)  # padding has no weight
        offsets = torch.stack([member.offsets(self._for_member(n, batch)) for n, member in enumerate(self.members)])
        expected, found = (((each - each[0]) / batch.sizes)[:, judged].cpu() for each in (offsets, energies))
        is_shifted = (expected.abs() > ZERO_GAP) & ((found - expected).abs() < expected.abs() / 4)
        for file, shifted, gaps in zip(self.files, is_shifted, found, strict=True):
            if 2 * shifted.sum() > len(shifted):
                raise UserError(
                    f"the energies of {file.path} lie {gaps[shifted].median():+.3g} eV/atom from those of "
                    f"{self.files[0].path}, as their reference energies do, so the two have different energy zeros "
                    "and cannot be a committee. Train them on data of one zero, or fine-tune one on the other's data"
                )
        self._unchecked -= set(batch.numbers[judged[batch.frame_of_atom]].tolist())

    def _of_member(self, member: int, batch: Batch) -> Prediction:
        prediction = self.members[member](batch)
        # A part of a frame has only a part of each force, so its uncertainty must wait for the sum.
        return self._with_uncertainty(member, prediction, batch) if batch.owned is None else prediction

    def _with_uncertainty(self, member: int, prediction: Prediction, batch: Batch) -> Prediction:
        """In place of the descriptors, if it was asked for. Its two tensors are on the CPU."""
        if not self.gives_uncertainty:
            return prediction
        tensors = features_of(prediction.pop("descriptors")), prediction["forces"], batch.numbers, batch.frame_of_atom
        features, forces, numbers, frame_of_atom = (tensor.cpu().numpy() for tensor in tensors)
        heads = np.zeros(len(batch.sizes), int) if batch.head is None else batch.head.cpu().numpy()
        of_atoms = self.forces_uncertainty(features, forces, numbers, heads[frame_of_atom], member)
        of_frames = self.files[member].needed_uncertainty().of_frames(of_atoms, frame_of_atom, heads)
        found = {FORCES_UNCERTAINTY: of_atoms, ENERGY_UNCERTAINTY: of_frames}
        return prediction | {name: torch.from_numpy(values) for name, values in found.items()}

    def forces_uncertainty(
        self, features: np.ndarray, forces: np.ndarray, numbers: np.ndarray, heads: np.ndarray | int, member: int = 0
    ) -> np.ndarray:
        """[atoms], eV/Å, from what one member gave for atoms of these atomic numbers."""
        file = self.files[member]
        species = np.zeros(LAST_ELEMENT + 1, int)
        species[list(file.spec.elements)] = range(len(file.spec.elements))
        return file.needed_uncertainty().of_atoms(features, forces, species[numbers], heads)

    def _for_member(self, member: int, batch: Batch) -> Batch:
        if batch.head is None or self.files[member].spec.conditions.heads == self.conditions.heads:
            return batch
        return dataclasses.replace(batch, head=constant(self.own_heads(member), batch.head.device)[batch.head])

    def predicted(self, batch: Batch, by_atom: bool = False) -> Prediction:
        """From a batch on the CPU. The result may have further rows, of padding.

        A compiled graph gets only the sum of the virials right. With `by_atom` it is not used.
        """
        spec = self.files[0].spec
        if len(self.files) == 1 and (most := atoms_in_piece(batch, spec, self.precision, self.device)):
            # Uncompiled, since a compiled graph would count the energy of all atoms in a piece.
            whole = in_pieces(lambda piece: self(piece.to(self.device)), batch, spec.arguments.layers, most)
            return self._with_uncertainty(0, whole, batch)
        return self((padded(batch, self.elements[0]) if self.is_compiled and not by_atom else batch).to(self.device))

    @property
    def is_compiled(self) -> bool:
        return any(member.compiled for member in self.members)

    def results(self, batch: Batch) -> list[dict[str, Any]]:
        """For each frame of a batch on the CPU, as ASE's calculators give them."""
        return [results for results, _ in self.results_and_virials(batch)]

    def results_and_virials(self, batch: Batch, by_atom: bool = False) -> list[tuple[dict[str, Any], np.ndarray]]:
        prediction = self.predicted(batch, by_atom)
        virials = batch.split({"rows": prediction.pop("virials").flatten(1)})
        frames = zip(by_frame(prediction, batch), virials, batch.volume.tolist(), strict=True)
        return [as_results(found, own["rows"], volume) for found, own, volume in frames]


def by_frame(prediction: Prediction, batch: Batch) -> list[dict[str, Any]]:
    """As `Batch.split`, which would take the energy's uncertainty for a value of each atom."""
    frames = batch.split({name: values for name, values in prediction.items() if name != ENERGY_UNCERTAINTY})
    if ENERGY_UNCERTAINTY in prediction:
        for frame, value in zip(frames, prediction[ENERGY_UNCERTAINTY].tolist(), strict=False):  # then padding
            frame[ENERGY_UNCERTAINTY] = value
    return frames


def as_results(found: dict[str, Any], virials: np.ndarray, volume: float) -> tuple[dict[str, Any], np.ndarray]:
    """With what follows from `virials` [atoms, 9]. Those are returned too, in Voigt order, and need no volume."""
    symmetric = in_voigt_order(virials)
    stresses = {"stresses": symmetric / volume} if volume else {}
    return stresses | found | {"free_energy": found["energy"]}, symmetric
