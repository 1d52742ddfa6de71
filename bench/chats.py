"""Writes records of random tokens that are as uneven as real chats."""

import argparse
import json
import random
from pathlib import Path

MEDIAN, SPREAD, SHORTEST, LONGEST = 450, 0.8, 16, 2048
RECORDS = 8 * 64
VOCABULARY = 128256  # Llama 3's


def write_chats(path: Path, count: int = RECORDS, vocabulary: int = VOCABULARY) -> None:
    """Their lengths are log-normal, and the first third of each is a prompt that is not trained."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            length = min(LONGEST, max(SHORTEST, int(MEDIAN * generator.lognormvariate(0, SPREAD))))
            ids = [generator.randrange(vocabulary) for _ in range(length)]
            labels = [-100] * (length // 3) + ids[length // 3 :]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    write_chats(parser.parse_args().file)
