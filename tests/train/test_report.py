"""`sluice report`, read with an HTML parser."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from harness import OFFLOADED
from oracle import LLAMA

MARKUP = "<img src=x onerror='alert(1)'>&amp;\"é"


class Element:
    def __init__(self, name, attributes=()):
        self.name, self.attributes, self.children = name, dict(attributes), []

    @property
    def text(self):
        return "".join(it if isinstance(it, str) else it.text for it in self.children)

    def all(self, name=None):
        for child in self.children:
            if isinstance(child, Element):
                if name in (None, child.name):
                    yield child
                yield from child.all(name)

    def figure(self, title):
        return next(it for it in self.all("figure") if it.children[0].text == title)

    def rows(self):
        return {
            row.children[0].text: [it.text for it in row.children[1:]] for row in self.all("tr")
        }

    def points(self):
        return np.array([pair.split(",") for pair in self.attributes["points"].split()], float)


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("")]

    def handle_starttag(self, name, attributes):
        self.open[-1].children.append(Element(name, attributes))
        if name != "meta":
            self.open.append(self.open[-1].children[-1])

    def handle_endtag(self, name):
        assert self.open.pop().name == name

    def handle_data(self, text):
        self.open[-1].children.append(text)


def page_at(path):
    parser = Parser()
    parser.feed(path.read_text())
    (page,) = parser.open
    return page


def report(sluice, output):
    assert "report.html" in sluice.tool("report", output)
    return page_at(output / "report.html")


def made_up_output(folder, steps, summary=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model": {"path": MARKUP}, MARKUP: MARKUP}))
    lines = [{"event": "step", "step": i + 1, "seconds": 1} | it for i, it in enumerate(steps)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def evaluated_output(folder, losses, config, **summary):
    """It has an evaluation at step 0 and after every step, and two sources."""
    lines = []
    for step, loss in enumerate(losses):
        trained = {"loss": loss + 1, "seconds": 1, "source_tokens": {MARKUP: 30, "b": 10}}
        lines += [{"event": "step", "step": step} | trained] if step > 0 else []
        by_source = {"source_loss": {MARKUP: loss - 1, "b": loss + 1}}
        lines.append({"event": "eval", "step": step, "loss": loss, "data": "ab12"} | by_source)
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.json").write_text(json.dumps(config | {"output": str(folder)}))
    best = {"status": "finished", "best_step": losses.index(min(losses))}
    (folder / "summary.json").write_text(json.dumps(best | summary))
    return folder


def read_off(figure, heights):
    """The values at those heights, going by the labels of the axis."""
    labels = [it for it in figure.all("text") if it.attributes["class"] == "y"][::-1]
    values = [float(it.text.replace(",", "")) for it in labels]
    tenth_of_a_unit = (values[0] - values[-1]) / 1900
    found = np.interp(heights, [float(it.attributes["y"]) for it in labels], values)
    return pytest.approx(list(found), abs=tenth_of_a_unit)


def test_the_page_shows_what_the_run_recorded(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.sequence_length": 8, "train.steps": 6, "train.global_batch": 2}
    settings |= {"schedule.type": "cosine", "train.precision": "fp16", "data.eval": "random"}
    run = sluice.train(settings | OFFLOADED | {"scaler.initial_scale": 256})
    page = report(sluice, run.output)

    for title, key in {
        "Loss": "loss",
        "Gradient norm": "grad_norm",
        "Learning rate": "lr",
        "Loss scale": "loss_scale",
        "Throughput": "tokens_per_second",
    }.items():
        figure = page.figure(title)
        assert run.series(key) == read_off(figure, next(figure.all("polyline")).points()[:, 1])
    assert f"evaluation, last {run.events('eval')[-1]['loss']:.4g}" in page.figure("Loss").text

    peak = page.figure("Memory by tier").rows()["host"][1].split()
    unit = {"KiB": 2**10, "MiB": 2**20}[peak[1]]
    assert peak[0] == f"{run.summary['peak_bytes']['host'] / unit:.2f}"
    assert page.figure("Plan").rows()["optimizer"] == ["host"]


def test_a_steps_time_is_divided_among_its_waits(sluice):
    steps = [{"wait_seconds": {"disk": disk, "ranks": 0.1}} for disk in (0.2, 0.4)]
    page = report(sluice, made_up_output(sluice.folder / "run", steps))
    assert page.figure("Where a step's time goes").rows() == {
        "Computing, and the rest": ["600.0 ms", "60%", ""],
        "Waiting for the disk": ["300.0 ms", "30%", ""],
        "Waiting for other ranks": ["100.0 ms", "10%", ""],
    }


def test_users_text_stays_text_and_nothing_is_fetched(sluice):
    summary = {"status": "failed", "error": MARKUP, "device_name": MARKUP}
    steps = [{"loss": 1, "wait_seconds": {MARKUP: 0.5}}]
    output = made_up_output(sluice.folder / MARKUP, steps, summary | {"plan": {"weights": MARKUP}})
    page = report(sluice, output)
    assert next(page.all("h1")).text == MARKUP
    assert page.text.count(MARKUP) == 10
    for element in page.all():
        assert element.name not in ("img", "script", "link")
        assert not {"src", "href", "onerror"} & set(element.attributes)
    assert "url(" not in page.text


def test_the_best_step_is_marked_and_the_sources_are_told_apart(sluice):
    output = evaluated_output(sluice.folder / "run", [5, 2, 3], {}, out_of_patience=True)
    page = report(sluice, output)
    loss = page.figure("Loss")
    (ring,) = (it for it in loss.all("circle") if it.attributes["class"] == "best")
    assert read_off(loss, [float(ring.attributes["cy"])]) == [2]
    assert "best 2 at step 1" in loss.text
    assert "out of patience" in page.text
    assert f"{MARKUP}, last 2" in page.figure("Evaluation loss by source").text
    assert page.figure("Tokens by source").rows()[MARKUP] == ["60", "75%", ""]


def test_runs_are_compared_within_their_objective(sluice):
    sft = {"objective": {"type": "lm"}, "optimizer": {"lr": 1, "eps": 2}, "lora": None}
    changes = {
        "a/sft": {},
        "b/sft": {"optimizer": {"lr": 3, "eps": 2}},
        f"b/{MARKUP}": {"objective": {"type": "dpo"}, "lora": {"start_from": MARKUP}},
    }
    for (name, change), losses in zip(changes.items(), [[5, 2, 3], [5, 4], [7, 6]], strict=True):
        evaluated_output(sluice.folder / name, losses, sft | change)
    assert "comparison.html" in sluice.tool("report", *changes)
    page = page_at(sluice.folder / "comparison.html")

    results = page.figure("Results").rows()
    assert results[""] == list(changes)
    assert results["Loss in evaluation"] == ["5 → 3", "5 → 4", "7 → 6"]
    assert results["Best evaluation"][0] == "loss 2 at step 1"
    absent = "\N{EN DASH}"
    assert page.figure("Settings that differ").rows() == {
        "": list(changes),
        "objective.type": ["lm", "lm", "dpo"],
        "optimizer.lr": ["1", "3", "1"],
        "lora.start_from": [absent, absent, MARKUP],
    }
    next_token, dpo, _ = page.all("section")
    for section, expected in ((next_token, [[5, 2, 3], [5, 4]]), (dpo, [[7, 6]])):
        figure = section.figure("Loss in evaluation")
        assert expected == [read_off(figure, it.points()[:, 1]) for it in figure.all("polyline")]
    assert not list(page.all("img"))

    assert "pages/two.html" in sluice.tool("report", "a/sft", "b/sft", "--output", "pages/two.html")
    assert "2 runs compared" in page_at(sluice.folder / "pages/two.html").text
    assert "is a folder" in sluice.tool("report", "a/sft", "--output", "pages", status=2)


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(sluice):
    steps = [{"loss": 9 if step == 29_999 else 2} for step in range(30_000)]
    output = made_up_output(sluice.folder / "run", steps)
    figure = report(sluice, output).figure("Loss")
    assert read_off(figure, [next(figure.all("polygon")).points()[:, 1].min()]) == [9]
    assert read_off(figure, [next(figure.all("polyline")).points()[:, 1].min()]) == [2.05]
    assert (output / "report.html").stat().st_size < 100_000


@pytest.mark.long_except("losses0")
@pytest.mark.parametrize("losses", [[], [None], [3], [0, 0]])
def test_a_run_that_has_only_begun(sluice, losses):
    output = made_up_output(sluice.folder / "run", [{"loss": loss} for loss in losses])
    page = report(sluice, output)
    assert "still running" in page.text
    lines = [line.points() for line in page.all("polyline")]
    assert len(lines) == (losses not in ([], [None]))
    assert np.isfinite(lines).all()


def test_a_torn_last_line_is_passed_over_and_a_damaged_one_is_named(sluice):
    output = made_up_output(sluice.folder / "run", [{"loss": 3}])
    whole = (output / "metrics.jsonl").read_text()
    (output / "metrics.jsonl").write_text(whole + whole[:20])
    assert "training, last 3" in report(sluice, output).text
    (output / "metrics.jsonl").write_text(whole + whole[:20] + "\n" + whole)
    assert "metrics.jsonl, line 2" in sluice.tool("report", output, status=2)
    assert "expected the output folder" in sluice.tool("report", sluice.folder, status=2)
