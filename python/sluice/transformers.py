"""transformers' Trainer, on Sluice. docs/trainers.md is its manual.

Importing this joins the job's ranks, so that TrainingArguments finds them.
"""

from sluice._trainer import versions

versions.require_tested("transformers", "accelerate")

import transformers  # noqa: E402

from sluice._trainer import arguments, ranks  # noqa: E402
from sluice._trainer.saving import Saving  # noqa: E402

__all__ = ["Trainer"]


class Trainer(Saving):
    """Takes the arguments of transformers.Trainer, and Sluice's own settings as `sluice_settings`.

    It shards the model in place when it first trains, evaluates or saves it.
    """


arguments.refuse_deepspeed_early(transformers.TrainingArguments)
if not ranks.is_helper_process():
    ranks.show_to_accelerate()
