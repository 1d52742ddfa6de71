"""Text becomes the ids that transformers gives it."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer, GPT2Config, LlamaConfig, MistralConfig

from sluice._data import text
from sluice._data.tokenizer import load

PIECES = [
    *["the", "Sluice", "isn't", "gate", "naïve", "e\u0301", "水门", "🙂", "3.14159", "2048", "—"],
    *[" ", " ", " ", " ", "  ", "\n", "\n\n", " \n", "\t", ".", ",", "<|endoftext|>", "<s>"],
]


def awkward_text(seed: int, pieces: int) -> str:
    """Mixed scripts, with runs so long that a cut inside one would show."""
    draw = random.Random(seed)
    return "".join(
        draw.choice(" =7a\n水") * draw.randrange(6000) if draw.random() < 5e-4 else piece
        for piece in draw.choices(PIECES, k=pieces)
    )


def trained_tokenizer(style: str) -> Tokenizer:
    """A small one that works like those of the model families."""
    tokenizer = Tokenizer(models.BPE())
    if style == "llama-2":  # the whole text is one word, and its start is marked
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif style == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.NFC()
        words = Regex(r" ?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(words, "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator([awkward_text(0, 5000), " =7a\n水" + "7" * 99], trainer)
    return tokenizer


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.smollm)],
)
def test_hub_tokenizers_agree_with_transformers_also_once_exported(driver, name):
    texts = [awkward_text(1, 120_000), "Hello, world"]
    assert len(texts[0]) > 3 * text.BLOCK_CHARACTERS
    (driver.folder / "long.txt").write_text(texts[0], encoding="utf-8-sig", newline="\r\n")
    (driver.folder / "short.txt").write_text(texts[1])
    reference = AutoTokenizer.from_pretrained(name)
    expected = [[*reference(each).input_ids, reference.eos_token_id] for each in texts]

    folder = driver.output("locate", name, "description")
    assert driver.ids(folder, "long.txt", "short.txt") == expected

    export = driver.folder / "export"
    AutoConfig.from_pretrained(name).save_pretrained(export)
    driver.output("export-tokenizer", folder, export)
    exported = AutoTokenizer.from_pretrained(export)
    assert [*exported(texts[1]).input_ids, exported.eos_token_id] == expected[1]
    assert exported.chat_template == reference.chat_template


@pytest.mark.parametrize("style", ["llama-2", "mistral", "llama-3"])
@pytest.mark.parametrize("block", [371, 3001])
def test_windows_give_the_ids_of_the_whole_text_from_any_seam_on(monkeypatch, style, block):
    monkeypatch.setattr(text, "TAIL_CHARACTERS", 1000)
    tokenizer = trained_tokenizer(style)
    whole = awkward_text(block, 20_000)
    windows = list(text.windows(whole[at : at + block] for at in range(0, len(whole), block)))
    encoded = [text.encode_window(tokenizer, window) for window in windows]

    def parts_from(first):
        joiner = text.Joiner(tokenizer, windows[first])
        return list(map(joiner.add, windows[first:], encoded[first:]))

    parts = parts_from(0)
    assert [each for part in parts for each in part or ()] == tokenizer.encode(whole).ids
    seams = [at + 1 for at, part in enumerate(parts[:-1]) if part is not None]
    assert len(seams) > 5
    assert parts_from(seams[3]) == parts[seams[3] :]


@pytest.mark.long_except("MistralConfig-*")
@pytest.mark.parametrize(
    ("model", "legacy"), [(LlamaConfig, False), (LlamaConfig, True), (MistralConfig, False)]
)
def test_space_markers_follow_the_class_that_transformers_picks(driver, model, legacy):
    tokenizer = trained_tokenizer("llama-2")
    tokenizer.model.byte_fallback = True
    tokenizer.save(str(driver.folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "legacy": legacy}
    driver.write("tokenizer_config.json", [config])
    model().save_pretrained(driver.folder)
    sample = " the gate</s><s>the<s> gate"
    expected = AutoTokenizer.from_pretrained(driver.folder)(sample).input_ids
    assert driver.ids(".", driver.write("a.txt", sample)) == [[*expected, 1]]


@pytest.mark.long
@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_special_tokens_appear_once(driver, template):
    tokenizer = trained_tokenizer("llama-3")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    body = tokenizer.encode("the gate isn't", add_special_tokens=False).ids
    tokenizer.enable_truncation(3)  # as left behind by an earlier use
    tokenizer.save(str(driver.folder / "tokenizer.json"))
    (driver.folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (driver.folder / "a.txt").write_text("the gate isn't")
    assert driver.ids("tokenizer.json", "a.txt") == [[0, *body, 1]]


@pytest.mark.long
def test_tokens_added_in_the_config_count_and_renew_the_cache(driver, word_tokenizer):
    (driver.folder / "a.txt").write_text("a <new> b")
    assert driver.ids(word_tokenizer, "a.txt") == [[2, 1, 1, 1, 3, 0]]
    config = {"eos_token": "<end>", "added_tokens_decoder": {"4": {"content": "<new>"}}}
    (word_tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    expected = AutoTokenizer.from_pretrained(word_tokenizer)("a <new> b").input_ids
    assert 4 in expected
    assert driver.ids(word_tokenizer, "a.txt") == [[*expected, 0]]


def test_text_and_records_mix_in_the_order_listed(driver, word_tokenizer):
    (driver.folder / "a.txt").write_text("a")
    (driver.folder / "b.jsonl").write_text('{"input_ids": [7, 8]}')
    (driver.folder / "c.txt").write_text("b")
    assert driver.ids(word_tokenizer, "a.txt", "b.jsonl", "c.txt") == [[2, 0], [7, 8], [3, 0]]


@pytest.mark.parametrize("has_config", [False, True])
def test_a_home_made_tokenizer_is_not_taken_for_its_models(word_tokenizer, has_config):
    GPT2Config(eos_token_id=0).save_pretrained(word_tokenizer)
    if not has_config:
        (word_tokenizer / "tokenizer_config.json").unlink()
    path = word_tokenizer / "tokenizer.json"
    assert load(path, 4).encode("a b c").ids == [2, 3, 1]
    assert load(path.rename(path.with_name("mine.json")), 4).encode("a b c").ids == [2, 3, 1]


def test_a_tokenizers_own_code_is_not_run_and_torch_is_not_imported(word_tokenizer):
    config = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (word_tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    (word_tokenizer / "mine.py").write_text("raise SystemExit(3)")
    program = (
        "import pathlib, sys; from sluice._data.tokenizer import load; "
        "print(load(pathlib.Path(sys.argv[1]), 4).encode('a b').ids, sys.modules.get('torch'))"
    )
    command = [sys.executable, "-c", program, word_tokenizer / "tokenizer.json"]
    package = Path(text.__file__).parents[2]
    done = subprocess.run(command, cwd=package, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[2, 3] None\n", "")


@pytest.mark.long
def test_a_missing_end_token_is_a_warning(driver, word_tokenizer):
    (word_tokenizer / "tokenizer_config.json").unlink()
    (driver.folder / "a.txt").write_text("a b")
    done = driver.call("rows", word_tokenizer, 4, "data.train=a.txt")
    assert json.loads(done.stdout)["tokens"] == [2, 3]
    assert "names no end token" in done.stderr


@pytest.mark.long
def test_refusals_name_the_cause(driver, word_tokenizer):
    def refusal(vocabulary=4):
        return driver.refusal("rows", word_tokenizer, vocabulary, "data.train=a.txt")

    (driver.folder / "a.txt").write_bytes(b"a b\n" * 100_000 + "café".encode("latin-1"))
    assert 'line 100001 of "a.txt" is not UTF-8' in refusal()
    driver.write("a.txt", "a b")
    assert "has ids up to 3" in refusal(vocabulary=3)
    (word_tokenizer / "tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json" in refusal()
    (word_tokenizer / "tokenizer.json").write_text("version https://git-lfs")
    assert "cannot load the tokenizer" in refusal()


@pytest.mark.parametrize("config", [GPT2Config, LlamaConfig])
def test_the_exported_byte_tokenizer_gives_bytes(driver, config):
    config(vocab_size=256, bos_token_id=None, eos_token_id=None).save_pretrained(driver.folder)
    driver.output("export-tokenizer", "bytes", driver.folder)
    tokenizer = AutoTokenizer.from_pretrained(driver.folder)
    sample = "".join(map(chr, range(0x900))) + " 水 , 🙂"
    assert len(tokenizer) == 256
    assert tokenizer(sample).input_ids == list(sample.encode())
    assert tokenizer.decode(list(sample.encode())) == sample
