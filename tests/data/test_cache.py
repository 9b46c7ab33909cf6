import mmap
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ase import Atoms

from mlip.core.errors import TrainingError
from mlip.data.cache import build as caching
from mlip.data.cache import draft, integrity, workers
from mlip.data.cache.store import ARRAYS
from mlip.readers.discovery.files import find_sources
from mlip.readers.sets.xyz import frame_boundaries
from mlip.system.liveness import Silence
from tests.data.samples import CUTOFF, assert_same, config, crystals, load, molecules, read, refusal, write

FRAMES = crystals(12)


@pytest.fixture
def builds(monkeypatch):
    """A list that grows by one with each build. Builds are slowed, so that other callers arrive during one."""
    calls, build = [], caching.write_frames

    def counted(*arguments):
        calls.append(arguments)
        time.sleep(0.1)
        return build(*arguments)

    monkeypatch.setattr(caching, "write_frames", counted)
    return calls


def test_the_cache_is_rebuilt_only_when_a_file_or_a_setting_changes(tmp_path, builds):
    path = write(tmp_path / "a.xyz", FRAMES)
    pairs = read(tmp_path).pairs.sum()
    load(tmp_path, split_seed=3, batch_size=2, group_by="file")
    assert len(builds) == 1
    assert read(tmp_path, cutoff=CUTOFF + 1).pairs.sum() > pairs

    before = path.stat()
    path.write_text(path.read_text().replace("energy=-1", "energy=-2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(tmp_path).batch([0]).values["energy"].item() == pytest.approx(FRAMES[0].get_potential_energy() - 10)
    assert len(builds) == 3


def test_a_frame_knows_its_most_crowded_atom(tmp_path):
    chain = Atoms("H3", [(0, 0, 0), (0, 0, 3), (0, 0, 6)])
    own_images = Atoms("H", cell=[3, 3, 3], pbc=True)
    frames = read(write(tmp_path / "a.xyz", [chain, own_images, Atoms("H")]))
    assert frames.most_neighbors.tolist() == [2, 6, 0]


def test_nothing_is_written_beside_the_data(tmp_path, monkeypatch):
    data = write(tmp_path / "data" / "a.xyz", FRAMES).parent
    data.chmod(0o555)
    assert read(data, cache_dir=str(tmp_path / "mine")).store.folder.parent == tmp_path / "mine"
    monkeypatch.delenv("MLIP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert read(data).store.folder.parent == tmp_path / "xdg" / "mlip"
    assert os.listdir(data) == ["a.xyz"]
    assert "set data.cache_dir" in refusal(data, cache_dir=str(data / "a.xyz" / "cache"))


def test_many_callers_share_one_build(tmp_path, builds):
    write(tmp_path / "a.xyz", FRAMES)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda _: read(tmp_path).fingerprint, range(16)))
    assert (len(builds), len(set(results))) == (1, 1)


def test_callers_that_wait_for_a_failing_build_get_its_error(tmp_path, builds):
    (tmp_path / "a.xyz").write_text("oops\n")
    with ThreadPoolExecutor(4) as pool:
        messages = set(pool.map(refusal, [tmp_path] * 4))
    assert len(builds) < 4
    assert messages == {refusal(tmp_path)}


def test_a_killed_builder_leaves_neither_a_cache_nor_a_lock(tmp_path, cache):
    write(tmp_path / "a.xyz", FRAMES)
    script = f"""
import os, signal, sys
from mlip.cli.inspect import run
from mlip.config.schema import DataConfig
from mlip.data.cache.store import StoreWriter
def die(*arguments):
    assert "torch" not in sys.modules
    os.kill(os.getpid(), signal.SIGKILL)
StoreWriter.absorb = die
run(DataConfig(path=sys.argv[1]), {CUTOFF}, True)
"""
    assert subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=False).returncode == -9
    assert len(list(cache.glob("*.building-*"))) == 1
    assert_same(read(tmp_path), FRAMES)
    assert not list(cache.glob("*.building-*"))


@pytest.mark.slow
def test_workers_end_with_a_killed_builder(tmp_path):
    write(tmp_path / "a.xyz", FRAMES)
    script = f"""
import multiprocessing, os, signal, sys
from mlip.config.schema import DataConfig
from mlip.data.cache import draft, integrity, workers
from mlip.data.cache.store import StoreWriter
from mlip.preparation.evaluation_sets import load_sets
def die(*arguments):
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
StoreWriter.absorb, workers.PARALLEL_BYTES = die, 0
load_sets(DataConfig(path=sys.argv[1]), {CUTOFF})
"""
    # This returns only when every process that shares the builder's output has closed it.
    result = subprocess.run([sys.executable, "-c", script, str(tmp_path)], capture_output=True, text=True, timeout=60)
    assert result.returncode == -9 and result.stdout.split(), result.stderr


def test_a_partly_purged_cache_is_rebuilt(tmp_path):
    folder = read(write(tmp_path / "a.xyz", FRAMES)).store.folder
    (folder / "forces.bin").write_bytes(b"")
    assert_same(read(tmp_path), FRAMES)


def spoil(path):
    """Flip one bit of the last byte, in place."""
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read()[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))


@pytest.mark.parametrize("name", [*ARRAYS, "table"])
def test_a_changed_bit_in_a_small_cache_rebuilds_it(tmp_path, caplog, name):
    path = read(write(tmp_path / "a.xyz", FRAMES)).store.folder / f"{name}.bin"
    spoil(path)
    assert_same(read(tmp_path), FRAMES)
    assert f"is damaged ({name}.bin has changed)" in caplog.text


def test_a_changed_manifest_rebuilds_the_cache(tmp_path):
    path = read(write(tmp_path / "a.xyz", FRAMES)).store.folder / "manifest.json"
    path.write_text(path.read_text().replace("a.xyz", "b.xyz"))
    assert read(tmp_path).origin(0) == "a.xyz frame 0"


@pytest.mark.parametrize("name", ["numbers", "positions", "forces", "pairs", "shifts", "info", "table"])
def test_damage_is_found_as_a_frame_is_read_and_the_next_start_rebuilds(tmp_path, monkeypatch, builds, name):
    monkeypatch.setattr(integrity, "SMALL_BYTES", 0)
    frames = read(write(tmp_path / "a.xyz", FRAMES))
    spoil(frames.store.folder / f"{name}.bin")
    frames.batch(range(11))
    for _ in range(2):  # the second time, the old files are not taken for the new ones
        with pytest.raises(TrainingError, match=f"{name}.bin has changed.*Repeat the command: it rebuilds"):
            frames.batch([11]), frames.info(11)
        assert_same(read(tmp_path), FRAMES)
    assert len(builds) == 2


def test_a_large_cache_is_not_read_whole_at_the_start(tmp_path, monkeypatch, builds):
    monkeypatch.setattr(integrity, "SMALL_BYTES", 0)
    folder = read(write(tmp_path / "a.xyz", FRAMES)).store.folder
    for name, expected in (("charges", 1), ("table", 2), ("composition", 3)):
        spoil(folder / f"{name}.bin")
        read(tmp_path)
        assert len(builds) == expected


def test_a_slow_build_is_waited_for_beyond_the_stall_timeout(tmp_path, monkeypatch):
    path = write(tmp_path / "a.xyz", FRAMES)
    add, calls = draft.StoreWriter.add, []
    monkeypatch.setattr(draft.StoreWriter, "add", lambda *row: (time.sleep(0.12), calls.append(add(*row))))
    arguments = find_sources(str(path))[0], config(path, {}), CUTOFF, 0.7
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda _: caching.open_cache(*arguments).folder, range(2)))) == 1
    assert len(calls) == len(FRAMES)


def test_time_spent_suspended_is_no_silence_of_the_builder():
    silence = Silence()
    silence.observe("pulse")
    silence.last -= 3600
    assert silence.observe("pulse") < 2


@pytest.mark.slow
def test_workers_give_the_same_frames_and_count_them_across_sections(tmp_path, monkeypatch, cache):
    path = write(tmp_path / "data" / "a.xyz", FRAMES)
    path.write_bytes(path.read_bytes().replace(b"\n4\n", b"\n\n4\n").replace(b"\n", b"\r\n"))
    write(tmp_path / "data" / "b.xyz", molecules(3))
    alone = load(path.parent, cache_dir=str(tmp_path / "alone"))

    monkeypatch.setattr(workers, "PARALLEL_BYTES", 0)
    monkeypatch.setattr(draft, "SECTION_BYTES", 1500)
    assert len(frame_boundaries(str(path), 1500)) > 3
    shared = load(path.parent)
    assert_same(shared.frames, FRAMES + molecules(3))
    assert (shared.fingerprint, shared.split, shared.keys) == (alone.fingerprint, alone.split, alone.keys)
    assert shared.frames.batch(range(15)).edge_index.equal(alone.frames.batch(range(15)).edge_index)

    path.write_bytes(path.read_bytes()[:-100])
    assert refusal(path.parent).startswith("a.xyz frame 11: ")
    assert not list(cache.glob("*.building-*"))


def test_the_fingerprint_follows_content_and_selection_only(tmp_path):
    frames = read(write(tmp_path / "a" / "a.xyz", FRAMES))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read(tmp_path / "b", cutoff=3.0).fingerprint == frames.fingerprint
    assert frames.select([0, 1]).fingerprint != frames.select([1, 0]).fingerprint
    other = crystals(12)
    other[5].calc.results["forces"][0, 0] += 1e-6
    assert read(write(tmp_path / "c.xyz", other)).fingerprint != frames.fingerprint


def test_reading_ahead_asks_for_the_bytes_that_a_batch_reads(tmp_path, monkeypatch):
    asked = []

    class Watched(mmap.mmap):
        def madvise(self, option, start, length):
            super().madvise(option, start, length)
            asked.append(self[start : start + length])

    monkeypatch.setattr(mmap, "mmap", Watched)
    frames = read(write(tmp_path / "frames.xyz", FRAMES))
    frames.read_ahead([])
    frames.read_ahead([9])
    row = frames.store.table[frames.rows[[9]]]
    for name, read_ahead in zip(("numbers", "positions", "forces", "pairs", "shifts"), asked, strict=True):
        assert read_ahead.endswith(frames.store.gather(name, row).tobytes())


def test_reading_ahead_takes_any_frames_and_changes_nothing(tmp_path):
    frames = read(write(tmp_path / "frames.xyz", [*FRAMES, *molecules(3)]))
    indices = list(range(len(frames)))
    before = frames.batch(indices)
    frames.read_ahead(indices)
    frames.read_ahead([])
    assert frames.batch(indices).edge_index.equal(before.edge_index)
