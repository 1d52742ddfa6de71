"""Chooses the operators that a model's layers run on, for its device and precision."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch

from sluice._language import delta_rule, packing


class Kernels:
    """Make it before the hooks, which wrap the forwards that it replaces."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._text = model.config.get_text_config(decoder=True)
        self._source = sys.modules[type(model.get_decoder()).__module__]
        self._device, self._dtype = device, dtype
        self._has_delta_rule = delta_rule.is_in(self._source)
        self._has_fla = (
            self._has_delta_rule
            and dtype != torch.float32
            and self._can_use("fla", "modules.causal_conv1d")
        )
        self._from_liger: list[str] = []
        self._replaced: dict[str, Any] = {}  # in the model's source file
        if self._can_use("liger_kernel", "ops"):
            from sluice._language import liger

            self._from_liger = liger.apply(model)
            # A tower may call the same function, with other angles.
            if model.config.model_type in liger.ROPE_TYPES:
                self._from_liger.append("RoPE")
                self._replaced["apply_rotary_pos_emb"] = liger.rotate

    def _can_use(self, package: str, part: str) -> bool:
        return (
            self._device.type == "cuda"
            and importlib.util.find_spec(package) is not None
            and importlib.util.find_spec(f"{package}.{part}") is not None
        )

    def describe(self) -> str:
        used, wanted = [], []
        if self._from_liger:
            used.append(f"Liger's {', '.join(self._from_liger)}")
        elif not self._can_use("liger_kernel", "ops"):
            wanted.append("liger-kernel")
        if self._has_fla:
            used.append("fla's gated delta rule")
        elif self._has_delta_rule and self._dtype != torch.float32:
            wanted.append("fla-core")
        text = "; ".join(used) or "PyTorch's"
        if wanted and self._device.type == "cuda":
            text += f" (installing {' and '.join(wanted)} would be faster)"
        return text

    @contextlib.contextmanager
    def in_force(
        self, *, packed: bool = False, has_usual_shapes: bool = False, is_trial: bool = False
    ) -> Iterator[None]:
        """For a forward and its backward, which may repeat it in another thread.

        cuDNN's attention is the fastest, but builds a graph for each new shape. fla tunes its
        kernels on the first tokens that it sees, so it must not see the few of a trial.
        """
        replaced = self._replaced
        if self._has_delta_rule:
            fused = self._has_fla and not is_trial
            replaced = replaced | delta_rule.operators(self._source, fused=fused)
        with contextlib.ExitStack() as stack:

            def assign(owner: object, name: str, value: object) -> None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            for name, operator in replaced.items():
                assign(self._source, name, operator)
            if packed:
                assign(self._text, "_attn_implementation", packing.ATTENTION)
            if self._dtype == torch.float32:
                assign(torch.backends.cudnn, "allow_tf32", False)
            if not has_usual_shapes:
                backend = torch.backends.cuda
                stack.callback(backend.enable_cudnn_sdp, backend.cudnn_sdp_enabled())
                backend.enable_cudnn_sdp(False)
            yield
