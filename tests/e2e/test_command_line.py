"""What people type and what they get back."""

import json
import math

import pytest
from safetensors.torch import load_file, save_file

import oracle
from harness import CHECKOUT, OFFLOADED, PROGRAM, assert_same_bits, random_records
from oracle import FAMILIES, GPT2, LLAMA, VOCABULARY


@pytest.fixture
def brief(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    return settings | {"data.sequence_length": 8, "train.steps": 3, "train.global_batch": 4}


def test_the_demo_learns(sluice):
    output = sluice.folder / "demo"
    command = [CHECKOUT / "scripts/mpirun.sh", "-n", "2", PROGRAM, "train", "configs/demo.json"]
    command += [f"output={output}", "train.steps=30", f"data.train={sluice.prose(2000)}"]
    done = sluice.call(["env", "-C", CHECKOUT, *command], {"XDG_CACHE_HOME": str(sluice.folder)})
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("step ")]
    assert len(lines) == 30
    for word in ("loss", "norm", "lr", "tokens/s", "MFU", "left"):
        assert word in lines[-1]
    for words in ("Memory per rank", "record(s) ->", "tokens ->", "steps an epoch"):
        assert words in done.stdout
    assert float(lines[-1].split()[3]) < math.log(256) - 2
    oracle.load_model(output / "model")


def test_the_demo_finds_its_own_text(sluice):
    command = ["env", "-C", CHECKOUT, PROGRAM, "prepare", "configs/demo.json", "--json"]
    done = sluice.call([*command, f"data.cache={sluice.folder / 'cache'}"])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] > 0


def test_the_saved_config_runs_again_and_keeps_auto(sluice, brief):
    first = sluice.train(brief | {"optimizer.lr": 1e-3})
    saved = json.loads((first.output / "config.json").read_text())
    assert saved["memory"]["optimizer"] == saved["train"]["micro_batch"] == "auto"
    sluice.config = first.output / "config.json"
    assert_same_bits(sluice.train({}), first)


def test_steps_and_epochs(sluice, brief):
    del brief["train.steps"]
    settings = brief | sluice.records(random_records([5] * 10, VOCABULARY))
    assert sluice.train(settings).series("tokens") == [20, 20, 10]
    sluice.config.write_text('\ufeff{"train": {"steps": 1,}, /* a comment */ } // and another')
    assert sluice.train(settings | {"train.epochs": 2}).series("step") == [1, 2, 3, 4, 5, 6]


def test_a_step_with_nothing_to_train_is_skipped(sluice, brief):
    records = random_records([5] * 12, VOCABULARY)
    for record in records[4:8]:
        record["labels"] = [-100] * 5
    run = sluice.train(brief | sluice.records(records) | {"schedule.type": "linear"})
    assert run.series("skipped") == [False, True, False]
    assert run.series("loss")[1] is None
    assert run.series("lr")[1] == run.series("lr")[2] < run.series("lr")[0]


@pytest.mark.long_except("change1-*", "change9-*")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"optimizer.learning_rate": 1}, "unknown key"),
        ({"train.lr": 1}, "Did you mean optimizer.lr?"),
        ({"train.global_batch": 0}, "expected a whole number from 1"),
        ({"train.epochs": 1}, "both set"),
        ({"objective.type": "dpo"}, "needs a file of pairs"),
        ({"objective.group_size": 4}, "objective.type is lm, which has no use for it"),
        ({"lora.rank": 0}, "lora.rank"),
        ({"deepspeed": "ds.json"}, "ds.json"),
        ({"train.precision": "fp4"}, "train.precision"),
        ({"train.precision": "fp8"}, "needs multiples of 16"),
        ({"train.precision": "fp16", "optimizer.state": "int8"}, "keeps the weights in bf16"),
        ({"optimizer.overlap": "backward"}, "cannot clip"),
        ({"memory.optimizer": "nvme"}, "memory.nvme_paths is empty"),
        ({"data.train": "missing.txt"}, "missing.txt"),
        ({"model.path": "./missing"}, "missing"),
    ],
)
def test_bad_settings_are_refused(sluice, brief, change, words):
    assert words in sluice.refusal(brief | change)


@pytest.mark.long_except("config0-*", "config2-*")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"model_type": "mixtral", "num_local_experts": 4096}, "num_local_experts"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, "quantized (gptq)"),
        (LLAMA | {"rope_scaling": {"type": "spiral"}}, '"spiral" is not supported'),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, "_factor"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (FAMILIES["phi3"] | {"partial_rotary_factor": 0.5}, "_factor"),
        (FAMILIES["gemma3_text"] | {"use_bidirectional_attention": True}, "bidirectional"),
        (LLAMA | {"hidden_act": "relu"}, '"relu" is not supported'),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        (LLAMA | {"num_key_value_heads": 4}, "key/value heads"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (GPT2 | {"n_positions": 4}, "has 4 positions"),
    ],
)
def test_unsupported_models_are_refused_by_name(sluice, brief, config, words):
    assert words in sluice.refusal(brief | {"model.path": sluice.bare_model(config, "other.json")})


@pytest.mark.long
def test_weights_that_are_not_the_models_are_refused_once_by_all_ranks(sluice, brief):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    brief["model.path"] = folder
    config = json.loads((folder / "config.json").read_text())
    for change, words in [
        ({"intermediate_size": 54}, "has the shape [53, 36]"),
        ({"num_hidden_layers": 4}, "lack model.layers.3"),
        ({"tie_word_embeddings": True}, "they differ"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert words in sluice.refusal(brief, ranks=3)


def test_a_folder_of_other_files_is_left_alone(sluice, brief):
    (sluice.folder / "mine").mkdir()
    (sluice.folder / "mine/notes.txt").write_text("keep")
    assert "did not make" in sluice.refusal(brief | {"output": sluice.folder / "mine"})


@pytest.mark.long
def test_a_gpu_that_cannot_be_used_is_an_error_and_no_move_to_the_cpu(sluice, brief):
    """In a private /dev that has NVIDIA's files, and no driver behind them."""
    setup = "mount -t tmpfs dev /dev && touch /dev/nvidiactl /dev/nvidia0 /dev/null && "
    setup += 'mknod /dev/urandom c 1 9 && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", setup, "sh"]
    if sluice.call([*prefix, "true"]).returncode != 0:
        pytest.skip("a private /dev needs root")
    automatic = brief | {"train.device": "auto"}
    assert "train.device=cpu" in sluice.train(automatic, status=2, prefix=prefix).done.stderr
    sluice.train(brief, prefix=prefix)
    sluice.train(automatic, prefix=[*prefix, "env", "CUDA_VISIBLE_DEVICES="])


@pytest.mark.long
def test_automatic_rows_are_as_long_as_the_longest_chat_that_fits(sluice):
    records = random_records([9, 9, 3000, 9, 9, 6000], VOCABULARY)
    model = sluice.bare_model(LLAMA | {"max_position_embeddings": 8192, "num_hidden_layers": 1})
    settings = {"model.path": model, "train.global_batch": 3} | sluice.records(records[:3])
    run = sluice.train(settings)
    assert run.series("tokens") == [3018]
    assert not (run.output / "dropped.jsonl").exists()

    tight = {
        "memory.device_budget": sluice.plan(
            settings
            | {
                "data.sequence_length": 4000,
                "train.micro_batch": 1,
                "train.sweep": 1,
                "memory.activations": "recompute",
            }
        )["predicted_bytes"]["device"]
    }
    settings |= sluice.records(records) | tight
    message = sluice.refusal(settings)
    assert "in this memory they can have only" in message
    assert "data.overlong=drop" in message
    run = sluice.train(settings | {"data.overlong": "drop"})
    assert sum(run.series("tokens")) == 3036
    assert json.loads((run.output / "dropped.jsonl").read_text())["line"] == 6


def test_plan_says_what_it_takes_from_this_machine(sluice, brief):
    elsewhere = brief | {"train.device": "auto", "memory.device_budget": "78GiB"}
    assert "this machine's free memory" in sluice.call(sluice.command("plan", elsewhere)).stderr
    assert not sluice.call(
        sluice.command("plan", elsewhere | {"memory.host_budget": "1TiB"})
    ).stderr


@pytest.mark.long
def test_non_finite_gradients_end_the_run_and_are_named(sluice, brief):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][0] = math.inf
    save_file(weights, folder / "model.safetensors")
    settings = brief | {"model.path": folder, "train.steps": 30}

    run = sluice.train(settings, ranks=2, status=1)
    assert run.series("skipped") == [True] * 20
    assert run.series("grad_norm") == [None] * 20
    assert (run.summary["status"], run.done.stderr.count("error: ")) == ("failed", 1)
    assert "lm_head.weight" in run.summary["error"]

    run = sluice.train(settings | {"optimizer.clip_norm": 0}, status=1)
    assert run.series("skipped") == [True] * 20
    assert not (run.output / "model").exists()


@pytest.mark.long_except("2")
@pytest.mark.parametrize("ranks", [1, 2])
def test_plan_predicts_what_train_does(sluice, brief, ranks):
    settings = brief | {"memory.device_budget": "2MiB", "memory.host_budget": "64MiB"}
    planned = sluice.plan(settings | OFFLOADED, "--ranks", ranks)
    summary = sluice.train(settings | OFFLOADED, ranks).summary
    assert planned["plan"] == summary["plan"]
    assert planned["predicted_bytes"] == summary["predicted_bytes"]
    for tier, peak in summary["peak_bytes"].items():
        assert peak <= planned["predicted_bytes"][tier]


def test_plan_needs_no_gpu_and_no_weights(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/llama-8b.json", "train.device": "auto"}
    settings |= {"memory.device_budget": "78GiB", "memory.host_budget": "120GiB"}
    alone = sluice.plan(settings)
    assert alone["parameters"] == 8_030_261_248
    assert set(alone["plan"]["optimizer"]) == {"device", "host"}
    many = sluice.plan(settings | {"train.global_batch": 512}, "--ranks", 64, "--nodes", 8)
    assert many["plan"]["optimizer"] == "device"


@pytest.mark.long
def test_sweeps_are_longer_between_nodes_where_that_hides_the_network(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/llama-8b.json", "train.device": "auto"}
    settings |= {"memory.device_budget": "77GiB", "memory.host_budget": "1000GiB"}
    settings |= {"train.global_batch": 16 * 32, "train.shard_ranks": 16}
    within, between = (sluice.plan(settings, "--ranks", 16, "--nodes", count) for count in (1, 8))
    assert within["limit"] == between["limit"] == "compute"
    short = {f"train.{key}": within["plan"][key] for key in ("micro_batch", "sweep")}
    assert sluice.plan(settings | short, "--ranks", 16, "--nodes", 8)["limit"] == "the network"


@pytest.mark.long
def test_a_long_step_moves_only_the_optimizer_out_to_recompute_less(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/qwen-7b.json", "train.device": "auto"}
    settings |= {"memory.device_budget": "77GiB", "memory.host_budget": "120GiB"}
    settings |= {"optimizer.state": "bf16", "data.sequence_length": 1024, "train.global_batch": 512}
    planned = sluice.plan(settings)
    plan = planned["plan"]
    assert (plan["weights"], plan["gradients"], plan["optimizer"]) == ("device", "device", "host")
    assert (
        planned["predicted_step_seconds"]
        < sluice.plan(settings | {"train.sweep": 16})["predicted_step_seconds"]
    )
    assert sluice.plan(settings | {"train.global_batch": 64})["plan"]["sweeps"] == 1


def test_what_cannot_fit_is_refused_with_a_setting_that_does(sluice, brief):
    settings = brief | {"memory.device_budget": "100KiB"}
    message = sluice.refusal(settings)
    assert "short" in message
    remedy = next(word for word in message.split() if word.startswith("memory.device_budget="))
    sluice.train(settings | dict([remedy.split("=")]))


def test_the_trace_and_the_metrics_say_where_time_went(sluice, brief):
    run = sluice.train(brief | OFFLOADED | {"train.trace_steps": 2}, ranks=2, chaos=3)
    for rank in range(2):
        events = json.loads((run.output / f"trace/rank-{rank}.json").read_text())["traceEvents"]
        names = [event["name"] for event in events if event["ph"] == "X" and event["dur"] >= 0]
        for name in ("fetch", "gather", "reduce-scatter", "update"):
            assert names.count(f"{name} head") == 2
    for step in run.events("step"):
        waits = step["wait_seconds"]
        assert set(waits) == {"weights", "update", "disk", "ranks", "copies"}
        assert 0 < sum(waits.values()) <= step["seconds"]
        assert waits["disk"] == 0


def test_help_lists_every_key(sluice, brief):
    text = sluice.call([PROGRAM, "train", "--help"]).stdout
    saved = json.loads((sluice.train(brief | {"lora.rank": 2}).output / "config.json").read_text())
    del saved["output"], saved["deepspeed"]
    for section, keys in saved.items():
        for key in keys:
            assert f"{section}.{key} = " in text
