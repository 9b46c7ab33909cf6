"""Give what is known of how each element binds, as arrays by atomic number.

The cohesive energies in bonding.csv are measured ones, after Kittel's Introduction to Solid State Physics. The dimers'
energies and the bonds are only approximate, as is all that it says of short-lived elements. An element beyond the table
takes the values of the one above it in the periodic table.
"""

from pathlib import Path

import numpy as np

from mlip.core.periodic_table import LAST_ELEMENT

_TABLE = np.loadtxt(Path(__file__).with_suffix(".csv"), delimiter=",", skiprows=1, usecols=range(1, 7))
_ROWS = [max(number - 1, 0) if number <= len(_TABLE) else number - 33 for number in range(LAST_ELEMENT + 1)]

COHESIVE_ENERGIES = _TABLE[_ROWS, 0]  # eV/atom, from the element at 0 K to lone atoms
DIMER_ENERGIES = _TABLE[_ROWS, 1]  # eV, to part two atoms
BONDS = _TABLE[_ROWS, 2]  # Å, between neighbours in the solid, or of a single bond
NEIGHBORS = _TABLE[_ROWS, 3]  # how many such bonds an atom has; 12 for most bcc metals too, whose next six are near
ELECTRONEGATIVITIES = _TABLE[_ROWS, 4]  # Pauling's
VALENCES = _TABLE[_ROWS, 5]  # the usual one in compounds; 0 for a noble gas
