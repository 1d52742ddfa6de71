"""lora.start_from, lora.train_also and lora.rslora, against PEFT."""

import peft
import pytest
import torch

import adapters
import objectives
import oracle
from harness import OFFLOADED, assert_same_bits, random_records
from oracle import FAMILIES, RECIPE, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_emb|embedding_layers)")

RECORDS = random_records([31, 7, 19, 44, 12, 5] * 2, VOCABULARY)
FORCED = {"model.implementation": "transformers"}
SFT = {
    "target_modules": ["q_proj", "down_proj"],
    "use_rslora": True,
    "modules_to_save": ["model.norm"],
}


def going_on(sluice, settings):
    """Settings that start from an adapter of PEFT's, and PEFT's model of it."""
    base, folder = settings.pop("model.path"), sluice.folder / "adapter"
    adapters.made_by_peft(base, folder, **SFT)
    return settings | {"lora.start_from": folder}, adapters.with_adapter(
        base, folder, is_trainable=True
    )


@pytest.mark.long_except("smollm-*more0")
@pytest.mark.parametrize(
    ("family", "modules", "more"),
    [
        ("smollm", "lm_head,norm", {}),
        ("llama3", "lm_head,o_proj", {"lora.train_tokens": [5, 17]}),
        ("gpt2", "wpe,ln_f,c_fc", {}),
        ("smollm", "embed_tokens,model.norm", FORCED),
    ],
)
def test_modules_trained_whole_and_rslora_match_peft(sluice, family, modules, more):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    settings = {"model.path": base} | sluice.records(RECORDS) | RECIPE | more
    settings |= {"lora.rank": 3, "lora.alpha": 5, "lora.rslora": True, "lora.train_also": modules}
    oracle.assert_same_loss(adapters.untrained(sluice, settings), oracle.load_model(base), RECORDS)
    adapters.assert_trains_and_merges(sluice, settings, RECORDS, OFFLOADED)


@pytest.mark.long_except("native")
@pytest.mark.parametrize("more", [{}, FORCED], ids=["native", "forced"])
def test_dpo_goes_on_from_an_adapter_which_is_its_reference(sluice, more):
    settings, model = going_on(sluice, objectives.dpo_settings(sluice) | more)
    method = objectives.Dpo(model, settings)
    trained = method.train(objectives.in_batches(objectives.PAIRS, 4))
    run = sluice.train(settings, ranks=2)
    adapters.assert_matches(run, trained)
    objectives.assert_same_figures(run, method)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.output / "model")
    oracle.assert_same_loss(loaded, model, RECORDS)


@pytest.mark.long
def test_a_module_that_peft_could_not_load_again_is_refused(sluice):
    settings = {"model.path": sluice.bare_model(FAMILIES["glm4_moe"]), "lora.train_also": "gate"}
    assert "e_score_correction_bias" in sluice.refusal(settings | sluice.records(RECORDS))


@pytest.mark.long
def test_a_resumed_run_asks_the_first_adapter_again(sluice):
    settings, _ = going_on(sluice, objectives.dpo_settings(sluice))
    stopped = sluice.with_output(settings)
    first = sluice.train(stopped | {"train.stop_after": 2})
    for table in (first.output / "reference").iterdir():
        table.unlink()
    assert_same_bits(sluice.train(stopped), sluice.train(settings))

    adapters.made_by_peft(sluice.folder / "model", sluice.folder / "adapter", seed=2, **SFT)
    assert "lora.start_from was" in sluice.refusal(stopped)


@pytest.mark.long
def test_grpo_goes_on_from_an_adapter_which_is_its_reference(sluice):
    settings, model = going_on(sluice, objectives.grpo_settings(sluice) | {"objective.beta": 0.3})
    run = sluice.train(settings | OFFLOADED)
    method = objectives.Grpo(model, settings)
    adapters.assert_matches(run, method.train(objectives.logged_rollouts(sluice)))
    objectives.assert_same_figures(run, method)


@pytest.mark.long
def test_a_run_may_add_targets_and_may_lose_nothing(sluice):
    base = oracle.save_model(FAMILIES["llama3"], sluice.folder / "base")
    settings = sluice.records(RECORDS) | RECIPE
    first = sluice.train(settings | {"model.path": base, "lora.rank": 3, "lora.targets": "v_proj"})
    settings |= {"lora.start_from": first.output}
    run = sluice.train(settings | {"lora.targets": "v_proj,up_proj", "train.steps": 1})
    with torch.no_grad():
        loss = oracle.loss_of(adapters.with_adapter(base, first.output / "model"), RECORDS[:4])
    assert run.series("loss") == pytest.approx([loss.item()], abs=1e-4)
    assert any("up_proj" in name for name in run.weights)

    for change, finding in (
        ({"lora.targets": "q_proj"}, "would not train"),
        ({"lora.rank": 4}, "lora.start_from has 3"),
        ({"lora.start_from": base}, "goes in model.path"),
        ({"model.path": first.output}, "count twice"),
    ):
        assert finding in sluice.refusal(settings | change)
