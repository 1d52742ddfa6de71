"""Trainer's checkpoints and saved models.

A checkpoint is Trainer's own, and loads as a model. Sluice's state takes the place of
`optimizer.pt` and `scheduler.pt` in it.
"""

from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from sluice import _api
from sluice._engine import InputError
from sluice._job import on_first_rank
from sluice._sharded import Sharded, is_sharded
from sluice._trainer import folders
from sluice._trainer.stepping import Stepping

STATE = "sluice"  # a folder in a checkpoint
MODEL_CARD = "README.md"


class Saving(Stepping):
    _partial: Path | None = None  # while a checkpoint is being written

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """All ranks must call it."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if not is_sharded(self.model):
            self._shard()

        def add_files(partial: Path) -> None:
            tokenizer = getattr(self.data_collator, "tokenizer", None)
            processor = tokenizer if self.processing_class is None else self.processing_class
            if processor is not None:
                processor.save_pretrained(partial)
            torch.save(self.args, partial / TRAINING_ARGS_NAME)
            if (partial / MODEL_CARD).exists() and (folder / MODEL_CARD).exists():
                # PEFT adds to the card that it finds.
                (partial / MODEL_CARD).write_bytes((folder / MODEL_CARD).read_bytes())
                self.model.create_or_update_model_card(partial)

        with folders.staged(folder, add_files) as partial:
            _api.export(self.model, partial)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _prepare_for_training(self, *args: Any, **named: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **named)
        if self.args.save_strategy != "no" and not self.args.save_only_model:
            Sharded.of(self.model).program_state(self._extras())  # it refuses before any work
        return prepared

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Trainer writes it out of sight, and older ones go only once it is in place."""
        output = Path(self._get_output_dir(trial))
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        best = output / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"

        def write_state(partial: Path) -> None:
            self.state.save_to_json(partial / name / TRAINER_STATE_NAME)

        with folders.staged(output, write_state) as partial:
            self._partial = partial
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._partial = None
            if best.name == name or best.exists():
                self.state.best_model_checkpoint = str(best)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(output / name))
        on_first_rank(
            lambda: rotate_checkpoints(
                output, self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True
            )
        )

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._partial or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._partial is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _api.save(self.model, Path(output_dir, STATE), **self._extras())

    def _extras(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Sluice's state has the weights too, and is read once the model is sharded."""
        checkpoint = Path(resume_from_checkpoint)
        if _has_state(checkpoint):
            return
        if (checkpoint / OPTIMIZER_NAME).exists() or is_sharded(self.model):
            raise InputError(
                f"resume_from_checkpoint={str(checkpoint)!r} has no optimizer state of Sluice's. "
                "To go on from its weights, load the model from it and start a new run"
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)  # it is of save_only_model

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and _has_state(Path(checkpoint)):
            _api.resume(self.model, Path(checkpoint, STATE), **self._extras())

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if not _has_state(best):
            raise InputError(
                f"load_best_model_at_end finds no Sluice state in {best}. Load the model from it"
            )
        _api.resume(self.model, best / STATE)


def _has_state(checkpoint: Path) -> bool:
    """One that has lost its files is refused, and does not pass for one that never had any."""
    if (checkpoint / STATE).exists() and not any((checkpoint / STATE).glob("checkpoints/*/*")):
        raise InputError(f"{checkpoint / STATE} is empty. Restore it, or use another checkpoint")
    return (checkpoint / STATE).exists()
