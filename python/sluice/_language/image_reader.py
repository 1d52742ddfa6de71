"""Turns records' images into a model's inputs, on other threads while a step is running."""

import collections
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from sluice._data import images
from sluice._refusals import passing_on_refusals

THREADS = 4
TOKEN_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")


class ImageReader:
    """It holds the pixels of no more than this step's records and the next one's."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        self._device = device
        self._threads = ThreadPoolExecutor(THREADS, "images")
        self._steps: collections.deque[dict[str, Future[dict[str, Any]]]] = collections.deque(
            maxlen=2
        )

    @functools.cached_property
    def _processor(self) -> images.Processor:
        return images.Processor(self._folder)

    def _begin(self, attachment: str) -> Future[dict[str, Any]]:
        processor = self._processor
        return self._threads.submit(lambda: processor.inputs(images.attached(attachment)))

    def read_ahead(self, attachments: list[str]) -> None:
        with passing_on_refusals():
            self._steps.append({it: self._begin(it) for it in dict.fromkeys(attachments)})

    def inputs(self, records: list[tuple[torch.Tensor, str]]) -> list[dict[str, Any]]:
        """The model's arguments, for each row of ids with its attachment, which may be empty."""
        with passing_on_refusals():
            begun = [self._take(attachment) if attachment else None for _, attachment in records]
            return [
                {"input_ids": ids} | (self._beside(ids, read.result()) if read else {})
                for (ids, _), read in zip(records, begun, strict=True)
            ]

    def _take(self, attachment: str) -> Future[dict[str, Any]]:
        found = (step.pop(attachment) for step in self._steps if attachment in step)
        return next(found, None) or self._begin(attachment)

    def _beside(self, ids: torch.Tensor, read: dict[str, Any]) -> dict[str, Any]:
        inputs = {key: it for key, it in read.items() if key not in ("input_ids", "attention_mask")}
        for key in inputs.keys() & TOKEN_TYPE_KEYS:
            inputs[key] = torch.tensor(self._processor.own.create_mm_token_type_ids(ids))
        return {
            key: it.to(self._device) if isinstance(it, torch.Tensor) else it
            for key, it in inputs.items()
        }
