"""Change a folder only for as long as this process owns it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from mlip.core.errors import TrainingError
from mlip.system.atomic import naming, write_to_disk
from mlip.system.locks import Lock


class OwnershipLost(TrainingError):
    """The folder was removed, or another process has taken it over."""


class OwnedFolder(Lock):
    """A folder belongs to the process that holds its lock: `with folder.acquire(timeout): folder.write(...)`.

    A job can lose its folder at any moment: the user removes it, or the job is suspended and another takes over. So
    each method that touches a path first confirms that the lock is still held, and raises `OwnershipLost` if not.
    """

    def __init__(self, path: Path, lock_name: str = ".lock") -> None:
        super().__init__(path / lock_name)
        self.path = path

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._held:
            if isinstance(error, Exception):  # if the folder is lost, that is the better explanation
                self._confirm()

    def read(self, path: Path) -> bytes:
        content = path.read_bytes()
        self._confirm()
        return content

    def write(self, path: Path, content: bytes | str) -> None:
        """Leave all of `content` in `path`, or, if this fails, what it held before."""
        with self.drafting(path) as draft:
            write_to_disk(draft, content)

    def append(self, path: Path, text: str) -> None:
        self._confirm()
        with naming(path), path.open("a") as file:
            file.write(text)

    def make_folder(self, path: Path) -> None:
        self._confirm()
        path.mkdir(parents=True, exist_ok=True)

    def remove(self, path: Path) -> None:
        """Remove a file, or as much as can be removed of a folder. It need not exist."""
        self._confirm()
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def publish(self, draft: Path, path: Path) -> None:
        """Rename a file or a folder to `path`, in one step."""
        self._confirm()
        draft.replace(path)

    @contextlib.contextmanager
    def drafting(self, path: Path) -> Iterator[Path]:
        """Yield a hidden name for a new file or folder, and publish that as `path` if the block succeeds."""
        self.remove(draft := path.with_name(f".{path.name}.partial"))
        try:
            with naming(path):
                yield draft
            self.publish(draft, path)
        except BaseException:
            with contextlib.suppress(OwnershipLost, OSError):
                self.remove(draft)
            raise

    def _confirm(self) -> None:
        if not self.is_held:
            raise OwnershipLost(
                f"{self.path} was removed or moved while this job worked in it, or taken over while this job was "
                "suspended, and may be another job's now; this job stops, and writes nothing more there"
            )
