"""The part of a layer that treats each token alone: an MLP, or a mixture of experts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import SigmoidRouter
from jax_engine.model.architecture import Architecture, Experts
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.operations import Hidden, Operations, Residual, Router


class Mlp(nnx.Module):
    """An MLP, or a stack of `experts` of them. If it is gated, `up` holds the gate's matrix and then the other."""

    def __init__(self, architecture: Architecture, width: int, dtype: DTypeLike, experts: int = 0) -> None:
        bias = architecture.mlp_bias
        fusion = architecture.mlp_fusion
        widths = [width, width] if fusion.gated else [width]
        self.up = Linear(architecture.width, widths, "outputs", dtype, bias=bias, fusion=fusion, experts=experts)
        self.down = Linear(width, [architecture.width], "inputs", dtype, bias=bias, experts=experts)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, ops: Operations) -> Residual:
        (inner,), hidden = ops.norm_and_linear(hidden, update, norm, self.up)
        return hidden, ops.linear(inner, self.down)[0]


class Mixture(nnx.Module):
    """A mixture of experts, which takes the place of a layer's MLP."""

    def __init__(self, architecture: Architecture, kind: Experts, dtype: DTypeLike) -> None:
        self.kind = kind
        self.router = Linear(architecture.width, [kind.count], "none", dtype, bias=kind.router_bias)
        self.choice_bias = Parameters([(kind.count,)]) if kind.sigmoid_groups else None
        self.expert_scales = Parameters([(kind.count,)], typical=1) if kind.expert_scales else None
        latent = kind.latent_width
        self.to_latent = Linear(architecture.width, [latent], "none", dtype) if latent else None
        self.experts = Mlp(replace(architecture, width=latent or architecture.width), kind.width, dtype, kind.count)
        self.from_latent = Linear(latent, [architecture.width], "none", dtype) if latent else None
        self.shared = Mlp(architecture, kind.shared_width, dtype) if kind.shared_width else None
        self.shared_gate = Linear(architecture.width, [1], "none", dtype) if kind.shared_gate else None

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, ops: Operations) -> Residual:
        inputs, hidden = ops.norm(hidden, update, norm)
        routed = self.routed(inputs, inputs, ops)
        if self.shared is None:
            return hidden, routed
        (shared,) = ops.linear(ops.linear(inputs, self.shared.up)[0], self.shared.down)
        if self.shared_gate is not None:
            shared = jax.nn.sigmoid(ops.linear(inputs, self.shared_gate)[0]) * shared
        return hidden, routed + shared

    def routed(self, inputs: Hidden, router_inputs: Hidden, ops: Operations) -> Hidden:
        """The weighted sum of the experts that the router chooses."""
        # The logits are float32, since rounded ones would tie far more often.
        (logits,) = ops.linear(router_inputs.astype(jnp.float32), self.router)
        if self.to_latent is not None:
            (inputs,) = ops.linear(inputs, self.to_latent)
        routed = ops.experts(inputs, logits, self._router(), self.experts.up, self.experts.down)
        return routed if self.from_latent is None else ops.linear(routed, self.from_latent)[0]

    def _router(self) -> Router:
        kind = self.kind
        sigmoid = None
        if self.choice_bias is not None and kind.sigmoid_groups:
            sigmoid = SigmoidRouter(self.choice_bias.arrays()[0], *kind.sigmoid_groups)
        expert_scales = None if self.expert_scales is None else self.expert_scales.arrays()[0]
        return Router(kind.per_token, kind.renormalized, sigmoid, kind.scale, expert_scales)


class NormedMixture(Mixture):
    """A mixture whose branches have norms of their own. The layer's norm serves only the shared expert."""

    def __init__(self, architecture: Architecture, kind: Experts, dtype: DTypeLike) -> None:
        super().__init__(architecture, kind, dtype)
        self.shared_output_norm = Norm(architecture.width, architecture.norm)
        self.router_norm = Norm(architecture.width, architecture.norm)
        self.experts_norm = Norm(architecture.width, architecture.norm)
        self.experts_output_norm = Norm(architecture.width, architecture.norm)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, ops: Operations) -> Residual:
        assert self.shared is not None
        hidden, shared = self.shared(hidden, update, norm, ops)
        shared, _ = ops.norm(shared, None, self.shared_output_norm)
        inputs, _ = ops.norm(hidden, None, self.experts_norm)
        router_inputs, _ = ops.norm(hidden, None, self.router_norm)
        routed = self.routed(inputs, router_inputs.astype(jnp.float32) * hidden.shape[-1] ** -0.5, ops)
        routed, _ = ops.norm(routed, None, self.experts_output_norm)
        return hidden, shared + routed
