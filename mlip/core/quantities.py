"""Declare the quantities that a frame can carry beside its geometry.

A declaration here is all that a quantity needs in order to be found in files, cached, batched, trained on, scored,
tabulated and plotted, and to have its keys `data.NAME_key` and `loss.NAME`. docs/design.md has an example.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

VOIGT = (0, 4, 8, 5, 2, 1), (0, 4, 8, 7, 6, 3)  # the places of each component in a flattened 3 × 3 matrix


def in_voigt_order(flat: Any) -> Any:
    """Return the symmetric part of flattened matrices, `[..., 9]`, in Voigt order, `[..., 6]`."""
    return (flat[..., VOIGT[0]] + flat[..., VOIGT[1]]) / 2


@dataclass(frozen=True)
class Form:
    """A form is one way in which files give a quantity, as a virial is for the stress."""

    name: str  # the user can name its key with data.NAME_key
    keys: str  # a pattern for the lower-case keys that are found with no setting
    weight_key: str  # the key of its weight in MACE's files, where zero marks a placeholder
    is_virial: bool = False  # the file gives an energy: minus the volume times the quantity
    offset: float = 0.0  # added to what the file says


@dataclass(frozen=True, kw_only=True)
class Quantity:
    name: str  # its key in a batch, a prediction, the calculator's results and metrics.json
    noun: str  # its name in tables and plots
    symbol: str  # its name in the progress line
    per_atom: bool  # otherwise one value a frame
    shape: tuple[int, ...] = ()  # the shape of one value; (6,) is a symmetric tensor in Voigt order
    unit: str
    dimension: tuple[int, int] = (0, 0)  # powers of energy and of length, by which a file's units are converted
    keys: str  # a pattern for its keys, as in `Form`
    other_forms: tuple[Form, ...] = ()
    agreement: tuple[float, float] = (1e-6, 1e-6)  # how far two keys of one frame may differ: absolute, relative
    is_label: bool = True  # otherwise an input, which the terms of the energy find in the batch
    from_descriptors: bool = False  # an invariant of each atom, for which a model gets a readout of its own
    weight: float = 1.0  # the default of loss.NAME
    softening: float = 1e-3  # the default loss is quadratic in errors below this
    limits: tuple[float, float] | None = None  # the RMSE above which the verdict is a caution, and a failure
    extensive: bool = False  # it grows with the frame, so its errors are taken per atom
    needs_volume: bool = False  # a frame with no volume does not have it
    needs_isolation: bool = False  # a periodic frame does not have it
    # Files hold such keys for many reasons. So one that cannot be used gets a warning and no error, unless the user
    # named it, and a batch holds the quantity only for a model that needs it.
    is_optional: bool = False
    default: float = 0.0  # the value for a frame that lacks it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        return Form(self.name, self.keys, f"config_{self.name}_weight"), *self.other_forms

    @property
    def metric(self) -> str:
        """Return the name of the error that is shown and judged."""
        return f"{self.name}_per_atom" if self.extensive else self.name

    @property
    def metric_unit(self) -> str:
        return f"{self.unit}/atom" if self.extensive else self.unit


ENERGY = Quantity(
    name="energy",
    noun="energy",
    symbol="E",
    per_atom=False,
    unit="eV",
    dimension=(1, 0),
    keys="(?:free[_-]?)?energy",
    agreement=(1e-6, 0.0),
    softening=1e-4,
    limits=(0.01, 0.05),
    extensive=True,
)
FORCES = Quantity(
    name="forces",
    noun="force",
    symbol="F",
    per_atom=True,
    shape=(3,),
    unit="eV/Å",
    dimension=(1, -1),
    keys="forces?",
    weight=2.0,
    softening=1e-3,
)
STRESS = Quantity(
    name="stress",
    noun="stress",
    symbol="σ",
    per_atom=False,
    shape=(6,),
    unit="eV/Å³",
    dimension=(1, -3),
    keys="stress",
    other_forms=(Form("virial", "virials?", "config_virials_weight", is_virial=True),),
    agreement=(1e-5, 1e-3),
    softening=1e-4,
    limits=(0.01, 0.05),
    needs_volume=True,
)
DIPOLE = Quantity(
    name="dipole",
    noun="dipole",
    symbol="μ",
    per_atom=False,
    shape=(3,),
    unit="e·Å",
    dimension=(0, 1),
    keys="dipoles?(?:[_-]?moment)?",
    agreement=(1e-4, 1e-4),
    needs_isolation=True,
    is_optional=True,
)
CHARGES = Quantity(
    name="charges",
    noun="charge",
    symbol="q",
    per_atom=True,
    unit="e",
    keys="(?:(?:partial|atomic)[_-]?)?charges?",
    agreement=(1e-4, 0.0),
    from_descriptors=True,
    is_optional=True,
)
CHARGE = Quantity(
    name="charge",
    noun="total charge",
    symbol="Q",
    per_atom=False,
    unit="e",
    keys="(?:(?:net|system|molecular)[_-]?)?charge",
    agreement=(1e-3, 0.0),
    is_label=False,
    is_optional=True,
)
SPIN = Quantity(
    name="spin",
    noun="multiplicity",
    symbol="2S+1",
    per_atom=False,
    unit="",
    keys="spin|(?:spin[_-]?)?mult(?:iplicity)?",
    other_forms=(Form("unpaired", "(?:n(?:um)?_?)?unpaired(?:_?electrons)?|uhf", "config_spin_weight", offset=1),),
    agreement=(1e-3, 0.0),
    is_label=False,
    is_optional=True,
    default=1.0,
)

# Add new ones at the end: the columns of a stopped run's metrics.csv are in this order.
_DECLARED = [ENERGY, FORCES, STRESS, DIPOLE, CHARGES, CHARGE, SPIN]

QUANTITIES = {quantity.name: quantity for quantity in _DECLARED}
LABELS = [quantity for quantity in _DECLARED if quantity.is_label]
INPUTS = [quantity for quantity in _DECLARED if not quantity.is_label]
ALWAYS_BATCHED = [quantity.name for quantity in _DECLARED if not quantity.is_optional]
FORMS = {form.name: quantity for quantity in _DECLARED for form in quantity.forms}
