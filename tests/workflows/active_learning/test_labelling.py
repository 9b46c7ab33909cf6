"""Frames are labelled in processes of their own, each in its folder, with a time limit and further tries."""

import json

import numpy as np
import pytest
from ase.build import bulk, fcc111

from mlip.config.learning import LearnConfig
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.active_learning.labelling.executors import Processes
from mlip.workflows.active_learning.labelling.labeller import LabelFolder, Labeller
from tests.ranks import wait_for
from tests.readers.writers.vasp import outcar
from tests.samples import labelled
from tests.workflows.active_learning.learning import is_alive


def label(path, structures, name, options, **settings):
    learn = LearnConfig(f"tests.workflows.active_learning.calculators.{name}", options, **settings)
    with OwnedFolder(path).acquire(0) as owner:
        executor, folder = Processes(learn), LabelFolder(path / "computed")
        try:
            Labeller(learn, executor, ["stress"], owner).label_all(dict(enumerate(structures)), folder)
        finally:
            executor.close()
    return folder


def crystals(count):
    return [bulk("Cu", a=3.5 + 0.02 * n) for n in range(count)]


def test_two_workers_label_at_once_each_frame_in_its_folder_with_its_k_points(tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    frames = [bulk("Cu", cubic=True).repeat((1, 2, 4)), fcc111("Cu", (1, 1, 2), vacuum=5, periodic=True)]
    folder = label(tmp_path, frames, "Telling", {"meeting": str(meeting)}, workers=2, kspacing=0.3, time_limit="60")
    for index, kpts in enumerate([[6, 3, 2], [10, 10, 1]]):
        told = json.loads((folder.file(index, "") / "try-1/told.json").read_text())
        assert (told["kpts"], told["directory"]) == (kpts, str(folder.file(index, "") / "try-1"))
    for atoms, frame in zip(folder.labelled(dict(enumerate(frames))).values(), frames, strict=True):
        np.testing.assert_allclose(atoms.get_stress(), labelled(frame, "stress").get_stress(), atol=1e-7)


def test_a_frame_is_tried_again_and_given_up_if_it_keeps_failing(tmp_path):
    first, second, third = ["crash", "crash", "unconverged", ""], ["crash", "", "unconverged"], ["crash"]
    options = {"bill": str(tmp_path / "bill"), "faults": dict(enumerate(first + second + third))}
    folder = label(tmp_path, crystals(4), "Billed", options)
    assert list(folder.labelled(dict(enumerate(crystals(4))))) == [1, 3]
    assert "the job died 3 times" in folder.failure(0) and "did not converge" in folder.failure(2)


@pytest.mark.slow
def test_a_calculation_that_hangs_is_ended_with_its_program(tmp_path):
    options = {"bill": str(tmp_path / "bill"), "faults": {0: "hang"}}
    folder = label(tmp_path, crystals(1), "Billed", options, time_limit="10")
    assert "learn.time_limit" in (folder.file(0, "") / "try-1/.error").read_text() and folder.file(0).exists()
    wait_for(lambda: not is_alive(int((tmp_path / "program").read_text())), 10)


def test_a_result_is_no_label_if_the_codes_own_output_says_that_it_did_not_converge(tmp_path):
    text = outcar([labelled(bulk("Cu", cubic=True), "energy", "forces", "stress")])
    (tmp_path / "OUTCAR").write_text(text)
    assert label(tmp_path, crystals(1), "Telling", {"output": str(tmp_path / "OUTCAR")}).file(0).exists()
    (tmp_path / "OUTCAR").write_text(text.replace("because EDIFF is reached", "EDIFF was not reached"))
    assert "OUTCAR" in label(tmp_path, crystals(2), "Telling", {"output": str(tmp_path / "OUTCAR")}).failure(1)
