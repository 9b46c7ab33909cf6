"""Place an element in the periodic table. Models depend on this, so it must never change."""

from collections.abc import Sized
from typing import NamedTuple

from mlip.core.errors import UserError

LAST_ELEMENT, GROUPS, PERIODS, F_ELECTRONS = 118, 18, 7, 14
_NOBLE_GASES = (2, 10, 18, 36, 54, 86, 118)


class Place(NamedTuple):
    period: int  # counted from 1
    group: int  # counted from 1; all of La to Lu and of Ac to Lr are in group 3
    f_count: int | None  # 0 to 14 for La to Lu and Ac to Lr, else None


def place_of(element: int) -> Place:
    period, end = next((period, end) for period, end in enumerate(_NOBLE_GASES, 1) if element <= end)
    from_left, from_right = element - (0, *_NOBLE_GASES)[period - 1], GROUPS - (end - element)
    if from_left <= 2 and element != end:
        return Place(period, from_left, None)
    if period >= 6 and from_right <= 3:
        return Place(period, 3, from_left - 3)
    return Place(period, from_right, None)


def check_by_number(values: Sized, name: str) -> None:
    if len(values) <= LAST_ELEMENT:
        raise UserError(f"{name} must have a value for each atomic number from 0 to {LAST_ELEMENT}")
