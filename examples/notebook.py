# %% [markdown]
# # From frames to vibrations, in Python
#
# Run this from the checkout, as a script or cell by cell. It takes under a minute.

# %% Train on lists of Atoms. The other arguments are the overrides of train.py.
import numpy as np
from ase.io import read
from ase.optimize import BFGS
from ase.vibrations import VibrationsData

import mlip

frames = {name: read(f"data/methanol/{name}.xyz", ":") for name in ("train", "test")}
model = mlip.train(frames, "experiment=fast", "run_dir=runs/notebook")

# %% How good is it?
evaluation = mlip.evaluate(model, frames["test"])
print(evaluation.verdict, evaluation.errors["frames"]["forces_rmse"], "eV/Å")

# %% Predict many structures at once, and find the one that is least like the training frames.
energies = [result["energy"] for result in model.predict(frames["test"])]
seen = np.concatenate(model.descriptors(frames["train"]))
novelty = [np.linalg.norm(rows[:, None] - seen, axis=2).min(1).max() for rows in model.descriptors(frames["test"])]
print("The most unusual test frame is number", np.argmax(novelty))

# %% Relax the lowest one with ASE, and take its frequencies from the Hessian.
atoms = frames["test"][np.argmin(energies)].copy()
atoms.calc = model.calculator()
BFGS(atoms, logfile=None).run(fmax=0.001)
frequencies = VibrationsData.from_2d(atoms, model.hessian(atoms)).get_frequencies().real[6:]
print("Frequencies, 1/cm:", frequencies.round())

# %% Keep it.
model.save("runs/methanol.safetensors")
print(mlip.load("runs/methanol.safetensors"))
