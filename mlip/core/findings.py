"""A finding is what mlip has found out about data or a model, and the one way in which that reaches the user.

A finding about the labels is logged at once. If it is a failure, the work stops there. Otherwise it is stored with the
model, and every evaluation of that model puts it into the report and the verdict.
"""

import enum
import logging
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlip.core.errors import UserError
from mlip.core.text import printable

log = logging.getLogger(__name__)


class Level(enum.IntEnum):
    NOTE = 0
    PASS = 1
    INCOMPLETE = 2  # a check found nothing wrong, but did not finish
    CAUTION = 3  # weak evidence of a wrong result
    FAIL = 4  # strong evidence

    @property
    def word(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str  # what was seen
    values: Sequence[Any] = ()  # the `Value`s that a physical check measured
    name: str = ""  # in `data.accept` and verdict.json
    mend: tuple[str, ...] = ()  # overrides that the user can paste to put it right

    def __str__(self) -> str:
        return f"{self.sentence} To mend it, add: {shlex.join(self.mend)}" if self.mend else self.text

    @property
    def sentence(self) -> str:
        return self.text if self.text.endswith((".", "?")) else f"{self.text}."

    def to_json(self) -> dict[str, Any]:
        return {"level": self.level.word, "text": self.text, "name": self.name, "mend": list(self.mend)}


def stored(provenance: Mapping[str, Any]) -> list[Finding]:
    """Return the findings that a model file holds."""
    try:
        return [
            Finding(Level[one["level"].upper()], str(one["text"]), (), str(one["name"]), tuple(map(str, one["mend"])))
            for one in provenance.get("findings", ())
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError("the model file's list of findings is damaged; use another copy of the file") from error


def accepting(findings: Iterable[Finding], names: Collection[str] | None) -> list[Finding]:
    """Return the findings, with those that `data.accept` names lowered to notes."""
    return [
        replace(one, level=Level.NOTE, text=f"{one.sentence} data.accept lets this pass.", mend=())
        if one.name in (names or ()) and one.level > Level.NOTE
        else one
        for one in findings
    ]


def logged(findings: Iterable[Finding]) -> None:
    for finding in findings:
        log.warning("%s", printable(str(finding)))


def refuse(findings: Iterable[Finding], accepted: Collection[str] | None = None) -> None:
    """Raise a UserError if any of the findings is a failure. Its last line has the overrides that mend them all.

    `accepted` are the names that `data.accept` holds already, which a new value of that key must repeat.
    """
    if not (failures := [one for one in findings if one.level == Level.FAIL]):
        return
    names = ",".join(dict.fromkeys([*(accepted or ()), *(one.name for one in failures)]))
    lines = [f"  {printable(one.sentence)}" for one in failures]
    lines.append(f"If you know the data to be sound, {shlex.quote(f'data.accept=[{names}]')} lets it pass.")
    if mend := list(dict.fromkeys(override for one in failures for override in one.mend)):
        lines += ["To mend it, add:", f"  {shlex.join(mend)}"]
    raise UserError("\n".join(["the data would give a wrong result:", *lines]))
