"""Write the files of an evaluation, which replace only an earlier evaluation's, and do so all together."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlip.core.errors import TrainingError, UserError
from mlip.system.locks import Busy
from mlip.system.owned_folder import OwnedFolder
from mlip.system.signals import stop_request

# How each file begins when this package wrote it, in any release. metrics.json marks the set as whole, so it is last.
RESULTS = {
    "predictions.xyz": rb"\d+\r?\n[^\n]*\bMLIP_set=",
    "ranking.csv": rb"(\xef\xbb\xbf)?index,origin,forces_std,",
    "report.html": rb"(?s).{0,2000}\xc2\xb7 mlip</title>",
    "verdict.json": rb'\{\s*"verdict":\s*"[^"]*",\s*"level":\s*"\w+",\s*"findings":',
    "metrics.json": rb'\{\s*"(\\.|[^"\\])*":\s*\{\s*"frames":',
}
_DRAFTS = ".evaluation-"


def refuse_foreign_files(folder: Path, beginnings: Mapping[str, bytes], setting: str) -> None:
    """Refuse a folder that holds, under one of these names, a file that does not begin as this package's does."""
    foreign = []
    for name, beginning in beginnings.items():
        try:
            with (folder / name).open("rb") as file:
                head = file.read(1 << 21)
            if head and not re.match(beginning, head):
                foreign.append(name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            foreign.append(name)
    if foreign:
        raise UserError(
            f"{folder} holds {', '.join(foreign)}, which mlip did not write and would replace; "
            f"move {'them' if foreign[1:] else 'it'}, or choose another {setting}"
        )


def prepare_output(output: Path, data: str) -> None:
    try:
        if (output / "train.log").exists() or (output / "checkpoints").is_dir():
            raise UserError(
                f"{output} is a run's folder, with results of its own; use --output {output / 'evaluation'}"
            )
        if data and (source := Path(data).resolve()).parent == output.resolve() and source.name in RESULTS:
            raise UserError(f"{data} would be replaced by its own evaluation; choose another --output")
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise UserError(f"cannot write in {output} ({error.strerror}); choose another --output") from error
    refuse_foreign_files(output, RESULTS, "--output")
    remove_drafts(output, older_than=24 * 3600)


@contextlib.contextmanager
def draft_in(output: Path) -> Iterator[Path]:
    """Yield a hidden folder that is this evaluation's alone."""
    with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=output, ignore_cleanup_errors=True) as draft:
        yield Path(draft)


def remove_drafts(output: Path, older_than: float) -> None:
    """Remove the drafts of killed evaluations: those that have not been written to for `older_than` seconds."""
    for draft in output.glob(f"{_DRAFTS}*"):
        with contextlib.suppress(OSError):
            if all(abs(time.time() - path.stat().st_mtime) >= older_than for path in (draft, *draft.iterdir())):
                shutil.rmtree(draft)


def publish(draft: Path, owner: OwnedFolder | None = None) -> None:
    """Move a draft's files to the folder above it, which is taken for that moment unless it has an `owner`."""
    output = draft.parent
    try:
        with stop_request().postponed(), contextlib.ExitStack() as held:
            owner = owner or held.enter_context(OwnedFolder(output, ".results.lock").acquire(timeout=20))
            names = [path.name for path in draft.iterdir()]  # fails if the folder has been removed and made anew
            refuse_foreign_files(output, RESULTS, "folder")
            for name in reversed(RESULTS):  # the old files go first, so that not even a kill leaves a mixture
                owner.remove(output / name)
            for name in filter(names.__contains__, RESULTS):
                owner.publish(draft / name, output / name)
    except Busy:
        raise TrainingError(f"another evaluation has stalled while writing in {output}; end it") from None
