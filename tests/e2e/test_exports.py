"""An export is whole, lands where it is told to, and computes what was trained."""

import fcntl
import json
import subprocess

import pytest
import torch

import oracle
from harness import CHECKOUT, PROGRAM, random_records
from oracle import FAMILIES, LLAMA, RECIPE, VOCABULARY

MODEL_FILES = ["config.json", "model.safetensors"]


@pytest.fixture
def brief(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    return sluice.with_output(settings | {"data.sequence_length": 8, "train.steps": 1})


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.long
def test_exports_to_one_folder_keep_out_of_each_others_way(sluice, brief):
    run = sluice.train(brief)
    (work := sluice.folder / "e.sluice-partial").mkdir()
    with (work / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another export is writing" in sluice.tool("export", run.output, "e", status=2)

    command = [PROGRAM, "export", run.output, sluice.folder / "e"]
    jobs = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert sorted(job.wait() for job in jobs) == [0, 2, 2]
    launched = [CHECKOUT / "scripts/mpirun.sh", "-n", "2", *command[:-1], "e2"]
    assert sluice.call(launched).returncode == 0
    assert [path.name for path in sorted(sluice.folder.glob("e[!m]*"))] == ["e2"]
    for name in ("e", "e2"):
        assert names_in(sluice.folder / name) == MODEL_FILES
        exported = oracle.load_model(sluice.folder / name).state_dict()
        torch.testing.assert_close(exported, run.weights, rtol=0, atol=0)


@pytest.mark.long
def test_a_mount_point_takes_an_export_and_keeps_the_earlier_one(sluice, brief, mount):
    volume = mount(brief["output"] / "model")
    run = sluice.train(brief)
    assert names_in(volume) == MODEL_FILES
    run = sluice.train(brief | {"export.dtype": "bf16"})
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.bfloat16}
    assert names_in(volume / "earlier") == MODEL_FILES

    other = mount(sluice.folder / "volume")
    (other / "lost+found").mkdir()
    sluice.tool("export", run.output, other)
    oracle.load_model(other)


@pytest.mark.long_except("False")
@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(sluice, brief, exists):
    target = sluice.folder / "elsewhere"
    if exists:
        target.mkdir()
    brief["output"].mkdir()
    (brief["output"] / "model").symlink_to("../elsewhere")
    sluice.train(brief)
    sluice.train(brief | {"export.dtype": "bf16"})
    assert (brief["output"] / "model").is_symlink()
    assert names_in(target) == names_in(sluice.folder / "elsewhere.earlier") == MODEL_FILES


@pytest.mark.long_except("yarn")
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": oracle.LLAMA3_ROPE},
        {"rope_theta": 70.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        # Its original length is the model's limit, which the export raises.
        {"rope_theta": 70.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    ],
    ids=["default", "llama3", "linear", "yarn"],
)
def test_the_trained_length_and_rope_are_there_for_transformers_4_and_5(sluice, rope):
    config = FAMILIES["smollm"] | rope | {"max_position_embeddings": 40}
    folder = oracle.save_model(config, sluice.folder / "model")
    (folder / "config.json").write_text(json.dumps(config))
    records = random_records([64] * 4, VOCABULARY)
    settings = {"model.path": folder, "data.sequence_length": 64, "optimizer.lr": 0}
    run = sluice.train(RECIPE | sluice.records(records) | settings)
    sluice.tool("export", run.output, "again")
    file = run.output / "model/config.json"
    saved = json.loads(file.read_text())
    assert saved == json.loads((sluice.folder / "again/config.json").read_text())
    assert saved["max_position_embeddings"] == 64

    # Each version reads only its own keys, and transformers 5 reads those of 4 as 4 does.
    for unread in ([], ["rope_parameters"], ["rope_theta", "rope_scaling"]):
        file.write_text(json.dumps({key: it for key, it in saved.items() if key not in unread}))
        loss = oracle.loss_of(oracle.load_model(file.parent), records).item()
        assert loss == pytest.approx(run.series("loss")[0], abs=1e-5)
