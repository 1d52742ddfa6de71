"""Preparing data always ends, and leaves no process behind."""

import os
import signal
import subprocess

import jinja2
import pytest
from processes import processes_in, wait_until

from sluice._data import watchdog

CHAT = {"prompt": "a" * 1000, "completion": "b"}
several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core, no workers")


def endless(body):
    loops = "".join(f"{{% for {name} in range(99999) %}}" for name in "abc")
    return loops + body + "{% endfor %}" * 3 + "{{ messages }}"


@pytest.fixture
def stuck(driver):
    """A job whose workers are in a template that loops, and one of those workers."""
    settings = [f"data.train={driver.write('a.jsonl', [CHAT] * 300)}", "data.cache=cache"]
    settings.append(f"data.chat_template={driver.write('a.jinja', endless(''))}")
    with subprocess.Popen(
        ["env", "--default-signal", driver.program, "rows", "bytes", "256", *settings],
        cwd=driver.folder,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:

        def workers():
            parents = processes_in(job.pid)
            return [it for it, parent in parents.items() if parents.get(parent) == job.pid]

        try:
            yield job, wait_until(lambda: workers()[1:])[0]
            wait_until(lambda: not processes_in(job.pid))
        finally:
            for left in processes_in(job.pid):
                os.kill(left, signal.SIGKILL)


@several_cores
def test_a_dead_worker_is_named(stuck):
    job, worker = stuck
    os.kill(worker, signal.SIGKILL)
    assert job.wait() == 1
    assert "tokenizing the data ended on signal 9. The usual cause" in job.stderr.read()


@several_cores
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_trainer_ends_them_all(driver, stuck, sent):
    job, _ = stuck
    job.send_signal(sent)
    assert job.wait() == -sent
    assert job.stderr.read() == ""  # it ends when no process has it open

    other = driver.write("b.txt", "other data")
    driver.records("bytes", other, cache="cache")
    assert [path.suffix for path in (driver.folder / "cache").iterdir()] == [".tokens"]


@pytest.mark.long
@pytest.mark.parametrize("start", ["", "{% generation %}a{% endgeneration %}"])
def test_a_template_that_prints_without_end_is_refused(driver, start):
    file = driver.write("a.jsonl", [CHAT])
    template = start + endless("{{ 'x' * 9999 ~ c }}")
    message = driver.why_not("bytes", file, chat_template=template, skip_bad_records=True)
    assert 'line 1 of "a.jsonl" makes the chat template print over 512 MiB' in message


@pytest.mark.long
def test_the_time_limit_is_for_one_rendering(monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_SECONDS", 0.2)
    brief = jinja2.Template("{% for a in range(99999) %}{% endfor %}done")
    with watchdog.watching_templates():
        assert {brief.render() for _ in range(500)} == {"done"}
        with pytest.raises(watchdog.RunawayTemplateError, match=r"run for over 0\.2 s"):
            jinja2.Template(endless("")).render()
