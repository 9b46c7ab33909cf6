"""Help for the tests of libraries that are built at first use."""

import os
import shutil
from pathlib import Path

import pytest

from mlip.inference.native.compiler import compiler

needs_compiler = pytest.mark.skipif(not shutil.which(compiler("c++")[0]), reason="there is no C++ compiler")


def copy_of_cache(monkeypatch, folder, damage):
    """Move on to a damaged copy, since this process has the first one's libraries loaded."""
    shutil.copytree(Path(os.environ["MLIP_CACHE_DIR"], ".built"), folder / ".built")
    monkeypatch.setenv("MLIP_CACHE_DIR", str(folder))
    for library in folder.glob(".built/*.so"):
        library.write_bytes(damage(library.read_bytes()))
