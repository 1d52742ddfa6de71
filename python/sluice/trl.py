"""trl's SFTTrainer, on Sluice. docs/trainers.md is its manual."""

from sluice._trainer import versions

versions.require_tested("trl")

from typing import Any  # noqa: E402

import trl  # noqa: E402

from sluice._engine import InputError  # noqa: E402
from sluice.transformers import Trainer  # noqa: E402

__all__ = ["SFTTrainer"]


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """Takes the arguments of trl.SFTTrainer, and Sluice's own settings as `sluice_settings`."""

    def __init__(self, model: Any, args: Any = None, *more: Any, **named: Any) -> None:
        if named.get("quantization_config") is not None:
            raise InputError(
                "quantization_config cannot be honoured. Remove it, or use `sluice train` with "
                "model.quantize"
            )
        if named.get("peft_config") is not None and hasattr(model, "_sluice"):
            raise InputError(
                "peft_config comes too late for a model that is sharded already. Call "
                "get_peft_model() in sluice.from_pretrained(prepare=...)"
            )
        if isinstance(model, str) and isinstance(args, trl.SFTConfig):
            # trl would load it onto the GPU, where it may not fit.
            args.model_init_kwargs = {"device_map": None} | (args.model_init_kwargs or {})
        super().__init__(model, args, *more, **named)
