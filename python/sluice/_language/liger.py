"""Puts Liger's kernels into a model's norms and MLPs.

Liger's own patches go by the model's type. They would replace the head too, and assume the type's
usual activation. Here a module gets a kernel only if it is seen to compute what that does. Each
still reads its weights from the module as it runs, which is what gathers them.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import nn

Forward = Callable[..., torch.Tensor]

WIDEST = 65536  # of the rows that the kernels take
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
GATES = {
    "SwiGLU": (nn.functional.silu, LigerSiLUMulFunction),
    "GeGLU": (functools.partial(nn.functional.gelu, approximate="tanh"), LigerGELUMulFunction),
}
# These rotate all of a head, and give both of its halves the same angles.
ROPE_TYPES = frozenset(
    {"gemma3_text", "granite", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
)


def apply(model: nn.Module) -> list[str]:
    """Returns the names of the kernels that it now has. Its parameters need no values yet."""
    names = set()
    for module in model.modules():
        if found := _as_norm(module) or _as_mlp(module):
            names.add(found[0])
            module.forward = found[1]
    return sorted(names)


def rotate(*heads_and_angles: torch.Tensor) -> Any:
    """Stands in for apply_rotary_pos_emb(query, key, cos, sin)."""
    return LigerRopeFunction.apply(*heads_and_angles)


def _as_norm(module: nn.Module) -> tuple[str, Forward] | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: it.shape for name, it in module.named_parameters()}
    if not (
        "RMSNorm" in type(module).__name__
        and isinstance(eps, float)
        and list(shapes) == ["weight"]
        and len(shapes["weight"]) == 1
        and shapes["weight"][0] <= WIDEST
    ):
        return None

    def normalize(offset: float, hidden_states: torch.Tensor) -> torch.Tensor:
        # All in fp32, and not in place, since a residual may share the gradient.
        return LigerRMSNormFunction.apply(hidden_states, module.weight, eps, offset, "gemma", False)

    def normalize_and_gate(hidden_states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return LigerSiLUMulFunction.apply(gate, normalize(0.0, hidden_states))

    rows, gate, weights = _samples(shapes["weight"][0])
    weight = weights[0, 2]
    normal = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    stand_in = _with(module, _parameters={"weight": weight})
    for offset in (0.0, 1.0):
        if _computes(stand_in, [rows], normal * (offset + weight)):
            return "RMSNorm", functools.partial(normalize, offset)
    if _computes(stand_in, [rows, gate], normal * weight * nn.functional.silu(gate)):
        return "RMSNorm", normalize_and_gate
    return None


def _as_mlp(module: nn.Module) -> tuple[str, Forward] | None:
    if (
        module._modules.keys() != {*PROJECTIONS, "act_fn"}
        or module._parameters
        or next(module.act_fn.parameters(), None) is not None
        or getattr(module.gate_proj, "out_features", WIDEST + 1) > WIDEST
    ):
        return None

    def forward(kernel: Any, x: torch.Tensor) -> torch.Tensor:
        return module.down_proj(kernel.apply(module.gate_proj(x), module.up_proj(x)))

    rows, gate, up = _samples(64)
    parts = {"gate_proj": lambda _: gate, "up_proj": lambda _: up, "down_proj": lambda it: it}
    stand_in = _with(module, _modules=module._modules | parts)
    for name, (activation, kernel) in GATES.items():
        if _computes(stand_in, [rows], activation(gate) * up):
            return name, functools.partial(forward, kernel)
    return None


def _samples(width: int) -> torch.Tensor:
    """Three inputs, with rows small enough to show an epsilon and large enough to meet a clamp."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor([[1e-4], [1e-2], [1], [3], [1e3]])
    return torch.randn(3, 2, len(scales), width, generator=generator) * scales


def _with(module: nn.Module, **attributes: object) -> nn.Module:
    stand_in = copy.copy(module)
    vars(stand_in).update(attributes, training=True)  # so that dropout shows
    return stand_in


def _computes(module: nn.Module, inputs: list[torch.Tensor], expected: torch.Tensor) -> bool:
    if len(inspect.signature(module.forward).parameters) != len(inputs):
        return False
    try:
        result = module.forward(*(it.clone() for it in inputs))
        return bool(
            result.shape == expected.shape and torch.allclose(result, expected, 1e-5, atol=1e-5)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
