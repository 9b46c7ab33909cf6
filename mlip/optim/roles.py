"""Decide what each optimizer does with a parameter of a given role, μP's learning rates included."""

from mlip.config.schema import ModelConfig, OptimizerConfig
from mlip.core.errors import UserError
from mlip.nn.layers import Role

# Under μP a hidden matrix's rate falls as width ratio ** -exponent, which keeps the spectral norm of its
# update steady (Yang et al., arXiv:2310.17813). Adam's update is close to low rank, so that norm grows as
# the width; an orthogonalised update with the same size of entries grows as its square root.
MUP_EXPONENTS = {"adamw": 1.0, "muon": 0.5, "soap": 0.5, "klsoap": 0.5}
# Of KL-SOAP's rate, for the parameters that it leaves to AdamW. An element's offset may have electronvolts to go, and
# the network would otherwise learn that error from the few formulas in which it sees the element.
ADAMW_SHARES = {Role.TABLE: 0.35, Role.OUTPUT: 0.35, Role.BIAS: 0.35, Role.OFFSETS: 5.0}

_MATRICES = (Role.INPUT, Role.HIDDEN, Role.FIXED)


def is_preconditioned(role: Role, config: OptimizerConfig) -> bool:
    """Return whether the matrix optimizer updates such a parameter. Otherwise AdamW does."""
    return config.name != "adamw" and role in _MATRICES


def learning_rate(role: Role, config: OptimizerConfig, width_ratio: float) -> float:
    if role is Role.HIDDEN and width_ratio != 1:
        return config.lr * width_ratio ** -MUP_EXPONENTS[config.name]
    return config.lr * ADAMW_SHARES.get(role, 1) if config.name == "klsoap" else config.lr


def decay_rate(role: Role, config: OptimizerConfig) -> float:
    """Return the fraction of a weight that a step at the peak rate removes. It does not change with the width."""
    return config.lr * config.weight_decay if role in _MATRICES else 0.0


def check_mup(model: ModelConfig, optimizer: OptimizerConfig) -> None:
    if model.base_width not in (None, model.width) and optimizer.name not in MUP_EXPONENTS:
        raise UserError(
            f"model.base_width: μP is not verified for optimizer={optimizer.name}; allowed: {', '.join(MUP_EXPONENTS)}"
        )
