"""The task of grpo.json: its rewards, and its records, which running this file prints."""

import itertools
import json
import re

Chat = list[dict[str, str]]


def correct(completions: list[Chat], total: list[int], **_: object) -> list[bool]:
    """Whether the last number is the sum."""
    numbers = [re.findall(r"\d+", chat[0]["content"]) for chat in completions]
    return [found[-1:] == [str(right)] for found, right in zip(numbers, total, strict=True)]


def brief(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Nearly 1 for a single token, and 0 for the longest that is allowed."""
    return [1 - len(ids) / 12 for ids in completion_ids]


if __name__ == "__main__":
    for one, other in itertools.product(range(1, 31), repeat=2):
        question = {"role": "user", "content": f"What is {one} + {other}?"}
        prompt = [{"role": "system", "content": "Be brief."}, question]
        print(json.dumps({"prompt": prompt, "total": one + other}))
