"""Compile pair_mlip.cpp against the LAMMPS that is loaded, and answer its calls under `mlip lammps`."""

import ctypes
import enum
import importlib.metadata
import os
import re
import sys
import traceback
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from ase.units import kcal, mol

from mlip.core.errors import TrainingError, UserError, exit_status, is_explained
from mlip.core.outputs import FORCES_UNCERTAINTY
from mlip.inference.engine import SMALLER_MODEL
from mlip.inference.native.compiler import CannotBuild, built_with_engine, compiler
from mlip.inference.native.potential_file import potential_file, runs_natively
from mlip.integrations.lammps.checks import check_heat_flux, check_insertions, check_masses
from mlip.integrations.lammps.choice import Choice, Opener, Style, read_coefficients
from mlip.integrations.lammps.domain import Domain, LocalAtoms
from mlip.system.memory import explained

SOURCE = Path(__file__).with_name("pair_mlip.cpp")
_OUTPUTS = frozenset({"energies", "forces", "stress"})  # that every step needs
_MEMORY: Any = ctypes.c_char * 2**48  # longer than any array. np.ctypeslib takes several times as long for a view
HEADERS = "MLIP_LAMMPS_HEADERS"  # the variable that names their folder


class _Event(enum.IntEnum):
    SETTINGS, COEFFICIENTS, INITIALISE, COMPUTE, DESTROY = range(5)


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("event", "step", "total", "owned", "all", "slots", "columns", "words")),
        *((name, c_int64) for name in ("exclusions", "watches")),
        ("arguments", POINTER(c_char_p)),
        ("positions", c_void_p),
        ("box", POINTER(c_double)),
        ("types", c_void_p),
        ("periodic", POINTER(c_int)),
        *((name, c_void_p) for name in ("neighbors", "results", "virial", "uncertainties")),
        ("cutoff", c_double),
        *((name, c_char_p) for name in ("conditions", "potential")),
        *((name, c_int64) for name in ("potential_size", "threads")),
    )


@dataclass
class _Instance:
    """Stands for one instance of the C++ class. `pair_style hybrid` may have several."""

    style: Style
    choice: Choice | None = None
    is_native: bool = False
    is_prepared: bool = False  # it has its potential, or its engine has been compiled if that is wanted
    texts: tuple[bytes, ...] = ()  # that the latest answer points to


class PairStyle:
    """Adds the style and `fix mlip/watch` to `lammps`, and answers their calls for as long as it is kept."""

    def __init__(self, lammps: Any, library: ctypes.CDLL, open_engine: Opener, compile: bool, native: bool) -> None:
        self._may_be_native = native
        self.lammps, self._library, self._open_engine, self._compiles = lammps, library, open_engine, compile
        self.rank, self.ranks = lammps.extract_setting("world_rank"), lammps.extract_setting("world_size")
        self._instances: dict[int, _Instance] = {}
        self._answer = ctypes.create_string_buffer(0)
        self._callback = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(_Call))(self._called)
        library.mlip_exchange.argtypes = c_void_p, c_void_p, c_int, c_int, c_int
        library.mlip_failure.restype = c_char_p
        library.mlip_install(lammps.lmp, self._callback)

    def failure(self) -> Exception | None:
        """Return the error of the first rank that failed in a call, on all ranks."""
        text = self._library.mlip_failure().decode(errors="replace")
        return (UserError if text[0] == "2" else TrainingError)(text[1:]) if text else None

    def abort(self, error: BaseException) -> NoReturn:
        """End all ranks, for an error that the others cannot learn of, since they may be waiting for this one."""
        print(f"error: on rank {self.rank}: {_message(error)}", file=sys.stderr, flush=True)
        self._library.mlip_abort(exit_status(error))
        os._exit(exit_status(error))

    def _called(self, pair: int, pointer: Any) -> int | None:
        """Answer a call. An exception cannot pass through LAMMPS, so it is returned as text."""
        call = pointer.contents
        try:
            self._dispatch(pair, call)
        except Exception as error:
            if call.event == _Event.COMPUTE and self.ranks > 1:
                self.abort(error)
            text = f"{exit_status(error)}{_message(error)}"
            self._answer = ctypes.create_string_buffer(text.encode(errors="replace"))
            return ctypes.addressof(self._answer)
        return None

    def _dispatch(self, pair: int, call: Any) -> None:
        words = [os.fsdecode(call.arguments[index]) for index in range(call.words)]
        if call.event == _Event.COMPUTE:
            self._compute(self._instances[pair], pair, call)
        elif call.event == _Event.DESTROY:
            self._instances.pop(pair, None)
        elif call.event == _Event.SETTINGS:
            style = Style.of(words)
            self._instances.setdefault(pair, _Instance(style)).style = style
        elif call.event == _Event.COEFFICIENTS:
            call.cutoff = self._load(self._instances[pair], words)
        elif call.event == _Event.INITIALISE:
            self._initialise(self._instances[pair], call, [line.split() for line in words])

    def _load(self, instance: _Instance, words: list[str]) -> float:
        instance.choice = choice = read_coefficients(self.lammps, instance.style, words, self._open_engine)
        instance.is_prepared, reach = False, choice.engine.capabilities.reach
        files = choice.engine.capabilities.files if self._may_be_native else ()
        instance.is_native = any(runs_natively(file.spec, energy_only=True) for file in files)
        if self.ranks > 1 and not instance.is_native:
            if reach.needs_whole_frames:
                raise UserError("a model with electrostatics runs on one rank only; start it without mpirun")
            # An architecture that cannot run so says it now, on all ranks, and not in the middle of an exchange.
            choice.engine.compute(Domain(LocalAtoms.none(), choice, self.rank, self.ranks), _OUTPUTS)
        return reach.cutoff

    def _initialise(self, instance: _Instance, call: Any, commands: list[list[str]]) -> None:
        if (choice := instance.choice) is None:
            raise UserError("`pair_style mlip` needs a line `pair_coeff * * MODEL ELEMENT ...`")
        if choice.style != instance.style:  # `pair_style` was repeated with other words
            choice, instance.is_prepared = replace(choice, style=instance.style), False
        capabilities, watches, potential = choice.engine.capabilities, bool(call.watches), b""
        compiles = self._compiles and not instance.is_native
        if not instance.is_native:
            self._check(choice, call, commands)
        elif not instance.is_prepared:
            potential = potential_file(capabilities.files[0], *choice.head_and_state)
        # Only now is it known whether a fix watches, and a compiled graph gives descriptors either always or never.
        if (watches and FORCES_UNCERTAINTY not in capabilities.outputs) or (compiles and not instance.is_prepared):
            engine = self._open_engine(capabilities.files or choice.engine, compile=compiles, uncertainty=watches)
            choice = replace(choice, engine=engine)
        instance.choice, instance.is_prepared = choice, True
        instance.texts = capabilities.conditions.as_comment(*choice.head_and_state).encode(), potential
        call.conditions, call.potential = instance.texts[0], potential or None
        call.potential_size, call.threads = len(potential), torch.get_num_threads()

    def _check(self, choice: Choice, call: Any, commands: list[list[str]]) -> None:
        check_masses(self.lammps, choice)
        check_heat_flux(choice, commands)
        for words in commands:
            if words[2] in ("gcmc", "widom"):
                check_insertions(choice, words, mol / kcal if self.lammps.extract_global("units") == "real" else 1)
        if call.exclusions and choice.engine.capabilities.reach.needs_whole_frames:
            raise UserError(
                "the model's electrostatics acts between all atoms, so `neigh_modify exclude` cannot leave out some "
                "pairs; remove it, or leave out whole atoms with `neigh_modify exclude group GROUP all`"
            )

    def _compute(self, instance: _Instance, pair: int, call: Any) -> None:
        def exchange(values: np.ndarray, is_forward: bool) -> None:
            doubles = values.shape[1] * values.itemsize // 8
            self._library.mlip_exchange(pair, values.ctypes.data, doubles, is_forward, values.dtype == np.float32)

        choice, types = instance.choice, _array(call.types, call.all, dtype=np.intc)
        assert choice
        local = LocalAtoms(
            positions=_array(call.positions, call.all, 3),
            numbers=choice.number_of_type.take(types),
            neighbors=_array(call.neighbors, call.owned, call.slots, dtype=np.intc),
            cell=_cell(call),
            pbc=np.array(call.periodic[:3], bool),
            total=call.total,
            exchange=exchange,
            results=_array(call.results, call.all, call.columns),
        )
        domain, results = Domain(local, choice, self.rank, self.ranks), local.results
        outputs = _OUTPUTS | {"virials"} if call.columns > 4 else _OUTPUTS
        with explained(lambda: f"on a structure of {call.owned:,} atoms; use more ranks, {SMALLER_MODEL}"):
            found = choice.engine.compute(domain, outputs | {FORCES_UNCERTAINTY} if call.watches else outputs)
        uncertainties = _array(call.uncertainties, call.owned) if call.watches else None
        _array(call.virial, 9)[:] = domain.hand_over(found, uncertainties)
        if instance.style.counts_from_atoms:
            results[: call.owned, 0] -= choice.origins[types[: call.owned]]


def _cell(call: Any) -> np.ndarray:
    xx, yy, zz, yz, xz, xy = call.box[:6]
    return np.array([[xx, 0, 0], [xy, yy, 0], [xz, yz, zz]])


def _array(address: int, *shape: int, dtype: type = np.float64) -> np.ndarray:
    """Return a view of LAMMPS's own memory, of which there may be none for no atoms."""
    return np.ndarray(shape, dtype, _MEMORY.from_address(address)) if shape[0] else np.zeros(shape, dtype)


def _message(error: BaseException) -> str:
    return str(error) if is_explained(error) else "".join(traceback.format_exception(error))


def load_pair_style(lammps: Any) -> ctypes.CDLL:
    # A class that was compiled for another build of LAMMPS would crash in this one.
    library = Path(lammps.lib._name)
    stamp = (library.stat().st_size, library.stat().st_mtime_ns) if library.is_file() else ()
    identity = str(library), stamp, lammps.version(), lammps.installed_packages
    return built_with_engine(SOURCE, _command(lammps), identity)


def _command(lammps: Any) -> list[str]:
    package = Path(str(sys.modules["lammps"].__file__)).parent
    headers = Path(os.environ.get(HEADERS) or package / "include/lammps").expanduser().absolute()
    if not (headers / "pair.h").is_file():
        raise CannotBuild(f"{headers} has no pair.h; set {HEADERS} to the src folder that this LAMMPS was built from")
    if (version := headers / "version.h").is_file():
        date = re.search(r'"(\d+) (\w{3})\w* (\d{4})"', version.read_text())
        loaded = str(lammps.version())
        if date and (int(date[1]), date[3]) != (int(loaded[6:]), loaded[:4]):
            raise CannotBuild(f"{headers} is of LAMMPS {date[0]}, and the one that is loaded is of {loaded}")
    folders, usual = [headers], "c++"
    if not lammps.has_mpi_support:
        folders.append(headers / "STUBS")
    elif headers.is_relative_to(package) and (of_mpich := mpich_files("mpi.h")):
        folders.append(of_mpich[0].parent)
    else:
        usual = "mpicxx"
    sizes = {(4, 4): "SMALLSMALL", (8, 4): "SMALLBIG", (8, 8): "BIGBIG"}
    size = sizes[lammps.extract_setting("bigint"), lammps.extract_setting("tagint")]
    # LAMMPS keeps pointers into a plugin that it has unloaded.
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-z,nodelete"]
    flags = [f"-DLAMMPS_{size}", f"-DLAMMPS_DATE={lammps.version()}", *linking]
    return [*compiler(usual), *flags, *(f"-I{folder}" for folder in folders)]


def mpich_files(*names: str) -> list[Path]:
    """Find files of PyPI's MPICH, which PyPI's LAMMPS is built on. Neither the loader nor a compiler looks there."""
    try:
        return [Path(file.locate()).resolve() for file in importlib.metadata.files("mpich") or [] if file.name in names]
    except importlib.metadata.PackageNotFoundError:
        return []
