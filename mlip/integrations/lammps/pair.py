"""The Python side of pair_mlip.cpp."""

import ctypes
import enum
import os
import sys
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from ase import Atoms

from mlip.core.conditions import State
from mlip.core.errors import TrainingError, UserError, exit_status, is_explained
from mlip.inference.committee import SMALLER_MODEL, Committee
from mlip.integrations.lammps.checks import check_heat_flux, check_insertions, check_masses
from mlip.integrations.lammps.choice import Choice, Style, read_coefficients
from mlip.integrations.lammps.domain import Domain, DomainModel
from mlip.integrations.watch import append, conditions_info, unlabelled_xyz
from mlip.models.file.model_file import ModelFile
from mlip.system.memory import explained


class _Event(enum.IntEnum):
    SETTINGS, COEFFICIENTS, INITIALISE, COMPUTE, DESTROY, SAVE = range(6)


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("event", "step", "total", "owned", "all", "slots", "columns", "words")),
        *((name, c_int64) for name in ("exclusions", "watches")),
        ("arguments", POINTER(c_char_p)),
        *((name, POINTER(c_double)) for name in ("positions", "box")),
        *((name, POINTER(c_int)) for name in ("types", "periodic", "neighbors")),
        *((name, POINTER(c_double)) for name in ("results", "virial", "cutoff", "uncertainties")),
    )


class _NotFinite(TrainingError):
    pass


@dataclass
class _Instance:
    """Of the C++ class. `pair_style hybrid` may have several."""

    style: Style
    model: DomainModel | None = None
    choice: Choice | None = None
    conditions: tuple[int, State] = (0, State())
    is_prepared: bool = False  # for the outputs that are now asked of it


class PairStyle:
    """Adds the style and `fix mlip/watch` to `lammps`, and answers their calls for as long as it is kept."""

    def __init__(
        self, lammps: Any, library: ctypes.CDLL, open_model: Callable[[ModelFile], Committee], compile: bool
    ) -> None:
        self.lammps, self._library, self._open_model, self._compiles = lammps, library, open_model, compile
        self.rank, self.ranks = lammps.extract_setting("world_rank"), lammps.extract_setting("world_size")
        self._instances: dict[int, _Instance] = {}
        self._answer = ctypes.create_string_buffer(0)
        self._callback = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(_Call))(self._called)
        library.mlip_exchange.argtypes = c_void_p, c_void_p, c_int, c_int, c_int
        library.mlip_failure.restype = c_char_p
        library.mlip_install(lammps.lmp, self._callback)

    def failure(self) -> Exception | None:
        """That of the first rank which failed in a call, on all ranks."""
        text = self._library.mlip_failure().decode(errors="replace")
        return (UserError if text[0] == "2" else TrainingError)(text[1:]) if text else None

    def abort(self, error: BaseException) -> NoReturn:
        """For a rank whose error the others cannot learn of, since they may be waiting for it."""
        print(f"error: on rank {self.rank}: {_message(error)}", file=sys.stderr, flush=True)
        self._library.mlip_abort(exit_status(error))
        os._exit(exit_status(error))

    def _called(self, pair: int, pointer: Any) -> int | None:
        """An exception cannot pass through LAMMPS, so it is returned as text."""
        call = pointer.contents
        try:
            self._dispatch(pair, call)
        except Exception as error:
            if call.event == _Event.COMPUTE and self.ranks > 1 and not isinstance(error, _NotFinite):
                self.abort(error)
            text = f"{exit_status(error)}{_message(error)}"
            self._answer = ctypes.create_string_buffer(text.encode(errors="replace"))
            return ctypes.addressof(self._answer)
        return None

    def _dispatch(self, pair: int, call: Any) -> None:
        words = [os.fsdecode(call.arguments[index]) for index in range(call.words)]
        if call.event == _Event.DESTROY:
            self._instances.pop(pair, None)
        elif call.event == _Event.SETTINGS:
            style = Style.of(words)
            self._instances.setdefault(pair, _Instance(style)).style = style
        elif call.event == _Event.COEFFICIENTS:
            call.cutoff[0] = self._load(self._instances[pair], words)
        elif call.event == _Event.INITIALISE:
            self._initialise(self._instances[pair], call, [line.split() for line in words])
        elif call.event == _Event.SAVE:
            if self.rank == 0:
                append(Path(words[0]).expanduser(), self._watched_frame(call) if call.total else "")
        else:
            self._compute(self._instances[pair], pair, call)

    def _load(self, instance: _Instance, words: list[str]) -> float:
        instance.choice = choice = read_coefficients(self.lammps, instance.style, words)
        committee, elements = self._open_model(choice.file), tuple(sorted(set(choice.number_of_type.tolist()) - {0}))
        committee.check_elements(elements, "pair_coeff")
        instance.conditions = instance.style.conditions(committee)
        instance.model = DomainModel(committee, elements, self.rank, self.ranks)
        instance.is_prepared = False
        return committee.cutoff

    def _initialise(self, instance: _Instance, call: Any, commands: list[list[str]]) -> None:
        if instance.model is None or instance.choice is None:
            raise UserError("`pair_style mlip` needs a line `pair_coeff * * MODEL ELEMENT ...`")
        committee = instance.model.committee
        instance.conditions = instance.style.conditions(committee)
        if instance.choice.style != instance.style:  # `pair_style` was repeated with other words
            instance.choice = replace(instance.choice, style=instance.style)
        self._check(instance.choice, call, commands)
        # Only now is it known whether a fix watches, and a compiled graph gives descriptors either always or never.
        if not instance.is_prepared or (call.watches and not instance.model.is_watched):
            instance.model.watch(bool(call.watches))
            if self._compiles:
                committee.members[0].compiled = None
                committee.compile()
            instance.is_prepared = True

    def _check(self, choice: Choice, call: Any, commands: list[list[str]]) -> None:
        check_masses(self.lammps, choice)
        check_heat_flux(choice, commands)
        for words in commands:
            if words[2] in ("gcmc", "widom"):
                check_insertions(choice, words)
        if call.exclusions and choice.file.spec.arguments.electrostatics:
            raise UserError(
                "the model's electrostatics acts between all atoms, so `neigh_modify exclude` cannot leave out some "
                "pairs; remove it, or leave out whole atoms with `neigh_modify exclude group GROUP all`"
            )

    def _compute(self, instance: _Instance, pair: int, call: Any) -> None:
        def exchange(values: np.ndarray, is_forward: bool) -> None:
            doubles = values.shape[1] * values.itemsize // 8
            self._library.mlip_exchange(pair, values.ctypes.data, doubles, is_forward, values.dtype == np.float32)

        assert instance.model and instance.choice
        types = _array(call.types, call.all)
        domain = Domain(
            positions=_array(call.positions, call.all, 3),
            numbers=instance.choice.number_of_type[types],
            neighbors=_array(call.neighbors, call.owned, call.slots),
            cell=_cell(call),
            pbc=np.array(call.periodic[:3], bool),
            total=call.total,
            exchange=exchange,
        )
        results = _array(call.results, call.all, call.columns)
        with explained(lambda: f"on a structure of {call.owned:,} atoms; use more ranks, {SMALLER_MODEL}"):
            _array(call.virial, 9)[:] = instance.model(domain, *instance.conditions, results)
            if call.watches:
                found = instance.model.uncertainties(domain, instance.conditions[0], results)
                _array(call.uncertainties, call.owned)[:] = found
        if instance.style.counts_from_atoms:
            results[: call.owned, 0] -= instance.choice.origins[types[: call.owned]]
        if not np.isfinite(results.sum()):
            raise _NotFinite(f"the forces at step {call.step} are not finite; look for atoms that overlap")

    def _watched_frame(self, call: Any) -> str:
        """From the rows that fix_watch.h has gathered. An atom that no model knows becomes the element X."""
        rows = _array(call.results, call.total, call.columns)
        rows = rows[rows[:, 0].argsort()]
        instances = list(self._instances.values())
        number_of_type = np.max([one.choice.number_of_type for one in instances if one.choice], axis=0)
        atoms = Atoms(number_of_type[rows[:, 1].astype(int)], rows[:, 2:5], cell=_cell(call), pbc=call.periodic[:3])
        assert instances[0].model
        conditions = conditions_info(instances[0].model.committee.conditions, *instances[0].conditions)
        return unlabelled_xyz(atoms, rows[:, 5], call.step, conditions)


def _cell(call: Any) -> np.ndarray:
    xx, yy, zz, yz, xz, xy = call.box[:6]
    return np.array([[xx, 0, 0], [xy, yy, 0], [xz, yz, zz]])


def _array(pointer: Any, *shape: int) -> np.ndarray:
    """In LAMMPS's own memory, of which there may be none for no atoms."""
    return np.ctypeslib.as_array(pointer, shape) if shape[0] else np.zeros(shape, pointer._type_)


def _message(error: BaseException) -> str:
    return str(error) if is_explained(error) else "".join(traceback.format_exception(error))
