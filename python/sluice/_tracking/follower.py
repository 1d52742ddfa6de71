"""Keeps one tracker up with the output folder."""

import itertools
import json
import os
import queue
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from sluice._data import channel
from sluice._data.errors import summary
from sluice._tracking.journal import Event, Journal, without_secrets
from sluice._tracking.ledger import Ledger
from sluice._tracking.tracker import TITLES, Job, Tracker, connect

EVENTS_AT_ONCE = 50
SHORTEST_PAUSE = 2  # seconds
LONGEST_PAUSE = 60
REPLY_WITHIN = 0.25

News = dict[str, str | bool]  # one of info, warning and done


class Follower:
    def __init__(
        self, tracker: str, project: str, name: str, output: Path, *, resumes: bool
    ) -> None:
        self._name = tracker
        self._journal = Journal(output)
        self._job = Job(project, name, self._journal.settings(), output)
        self._ledger = Ledger(output / "tracking" / tracker, resumes=resumes)
        self._tracker: Tracker | None = None
        self._place = ""
        self._last_tried: dict[str, Event] = {}

    def follow(self, job_ended: threading.Event, tell: Callable[[News], None]) -> None:
        """Returns when the job has ended, and the tracker has all of it or has failed since."""
        title = TITLES[self._name]
        pause, has_warned = SHORTEST_PAUSE, False
        while True:
            is_last = job_ended.is_set()  # before reading, so that no line can come after
            try:
                tracker = self._tracker or self._connect()
                if self._place != tracker.place:
                    self._place = tracker.place
                    tell({"info": f"{title}: {without_secrets(tracker.place)}"})
                self._catch_up(tracker)
                if is_last:
                    tracker.close(self._journal.result())
                    return
                pause = SHORTEST_PAUSE
            except Exception as problem:  # the clients let every library's errors through
                self._tracker = None
                cause = without_secrets(summary(problem))
                if job_ended.is_set():
                    lack = "lacks part of this run, which the next job in this output will send"
                    tell({"warning": f"{title} {lack}: {cause}"})
                    return
                if not has_warned:
                    tell({"warning": f"{title} fails, and will catch up if it recovers: {cause}"})
                pause, has_warned = min(2 * pause, LONGEST_PAUSE), True
            job_ended.wait(pause)

    def _connect(self) -> Tracker:
        self._tracker = connect(self._name, self._job, self._ledger)
        self._journal.rewind()  # it may turn out to have lost any of the events
        return self._tracker

    def _catch_up(self, tracker: Tracker) -> None:
        new = (it for it in iter(self._journal.next_event, None) if it.mark not in self._ledger)
        while events := list(itertools.islice(new, EVENTS_AT_ONCE)):
            # A try that failed may have arrived. With the same times, MLflow keeps one of the two.
            events = [self._last_tried.get(it.mark, it) for it in events]
            self._last_tried = {it.mark: it for it in events}
            tracker.send(events)
            self._ledger.add([it.mark for it in events])


def serve(follower: Follower) -> None:
    """Follows, and meanwhile answers each of the trainer's requests with the news, if any."""
    # A scheduler signals all of a job's processes, and then the trainer still has steps to write.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    channel.keep_to_itself()
    # What the clients print would break the log's lines.
    with Path(os.devnull).open("w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)

    job_ended = threading.Event()
    news: queue.SimpleQueue[News] = queue.SimpleQueue()

    def answer() -> None:
        for request in channel.requests():
            if request == b"finish\n":
                job_ended.set()
            try:
                reply = news.get(timeout=REPLY_WITHIN)
            except queue.Empty:
                reply = {}
            channel.send(channel.Reply.RESULT, json.dumps(reply))

    answering = threading.Thread(target=answer, daemon=True)
    answering.start()
    follower.follow(job_ended, news.put)
    news.put({"done": True})
    answering.join()
