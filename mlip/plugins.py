"""These are the names that another package needs to add an architecture or a loss. docs/design.md shows how."""

from mlip.config.fields import number
from mlip.config.schema import LossConfig, ModelConfig
from mlip.models.spec import Backbone, ModelSpec
from mlip.nn.layers import Role
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.radial import Envelope
from mlip.training.loss import Loss

__all__ = ["Backbone", "Envelope", "Loss", "LossConfig", "ModelConfig", "ModelSpec", "Neighborhood", "Role", "number"]
