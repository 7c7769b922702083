"""The meshes that the tests of placement run on."""

import jax
import numpy as np
from jax.sharding import Mesh

from jax_engine.weights.placement.mesh import AXIS


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,))
