"""Trackers' servers on this machine, which can be told to fail."""

import contextlib
import json
import threading

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    """Serves a WSGI application while its `state` is "up". The others are "down" and "hung"."""

    def __init__(self, application):
        self.application, self.state = application, "up"
        self.refusals = threading.Semaphore(0)
        self._closed = threading.Event()
        self._http = make_server("127.0.0.1", 0, self, threaded=True, request_handler=QuietHandler)
        self.address = f"http://127.0.0.1:{self._http.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def __call__(self, request, respond):
        if (state := self.state) == "up":
            return self.application(request, respond)
        self.refusals.release()
        if state == "hung":
            self._closed.wait()
        return Response(status=503)(request, respond)

    def close(self):
        self._closed.set()
        self._http.shutdown()


@contextlib.contextmanager
def mlflow_server(folder):
    """MLflow's own, on SQLite."""
    import mlflow
    from mlflow.server import app, handlers

    database = folder / "mlflow.db"
    store = f"sqlite:///{database}"
    handlers.initialize_backend_stores(store, store, str(folder / "artifacts"))
    mlflow.set_tracking_uri(None)  # else clients in this process would bypass the server
    with contextlib.closing(Server(app)) as server:
        server.database = database
        yield server


class WandbStandIn:
    """Answers as little of W&B's API as lets the real client start, resume and finish runs."""

    def __init__(self):
        self.rows, self.exit_codes, self.uploads = {}, {}, []

    @Request.application
    def __call__(self, request):
        self.uploads.append(request.get_data(as_text=True))
        body = json.loads(self.uploads[-1] or "{}")
        if request.path.endswith("/file_stream"):
            run = request.path.split("/")[-2]
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows[run] += map(json.loads, lines)
            if body.get("complete"):
                self.exit_codes[run] = body["exitcode"]
            return Response("{}")
        return Response(json.dumps({"data": self._query(body)}), content_type="application/json")

    def _query(self, body):
        query, run = body.get("query", ""), (body.get("variables") or {}).get("name")
        if "upsertBucket" in query:
            self.rows.setdefault(run, [])
            project = {"name": body["variables"]["project"], "entity": {"name": "team"}}
            return {"upsertBucket": {"bucket": {"id": run, "name": run, "project": project}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"files": [], "uploadHeaders": []}}
        if "RunResumeStatus" in query and run in self.rows:
            bucket = {
                "id": run,
                "name": run,
                "historyLineCount": len(self.rows[run]),
                "historyTail": json.dumps([json.dumps(it) for it in self.rows[run][-1:]]),
                "wandbConfig": '{"t": 1}',
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
            }
            return {"model": {"bucket": bucket}}
        return (
            {"viewer": {"id": "1", "entity": "team", "username": "user"}}
            if "iewer" in query
            else {}
        )
