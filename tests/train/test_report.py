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


def report(sluice, output):
    assert "report.html" in sluice.tool("report", output)
    parser = Parser()
    parser.feed((output / "report.html").read_text())
    (page,) = parser.open
    return page


def made_up_output(folder, steps, summary=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model": {"path": MARKUP}, MARKUP: MARKUP}))
    lines = [{"event": "step", "step": i + 1, "seconds": 1} | it for i, it in enumerate(steps)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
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
    assert f"evaluation, last {run.events('eval')[0]['loss']:.4g}" in page.figure("Loss").text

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
