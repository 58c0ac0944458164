"""A stand-in for a Tinker server, which the real SDK talks to. Its weights are only the count of optimiser steps."""

import json
import threading
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from tinker.proto import tinker_public_pb2 as proto


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        server, data = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        route, _, rest = self.path.removeprefix("/api/v1/").partition("/")
        status, answer = 503, {"detail": "It is down."}
        if not server.is_down and route not in server.failing:
            try:
                body = json.loads(data) if data.startswith(b"{") else data or rest
                status, answer = 200, getattr(server, route)(body)
            except ValueError as error:
                status, answer = 422, {"detail": str(error)}
            except (AttributeError, LookupError) as error:
                status, answer = 404, {"detail": f"Not found: {error}"}
        is_json = isinstance(answer, dict)
        data = json.dumps(answer).encode() if is_json else answer.SerializeToString()
        self.send_response(status)
        self.send_header("content-type", "application/json" if is_json else "application/x-protobuf")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = _serve

    def log_message(self, *arguments):
        pass


class TinkerServer(ThreadingHTTPServer):
    """`say` gives the ids to sample, from the steps that the weights have had and the request.

    `batches` has each forward and backward pass, and `before_step` is called as an optimiser step is waited for.
    With `is_skyrl`, it names checkpoints and resumes as that server does.
    """

    request_queue_size = 128

    def __init__(self, say):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.say, self.before_step, self.is_down = say, lambda: None, False
        self.failing, self.is_skyrl, self.sampled_from = set(), False, []
        self.url, self.batches, self.checkpoints = f"http://127.0.0.1:{self.server_port}", [], {}
        self._ids, self._futures, self._steps = map(str, count()), {}, {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that gives up a request is no error."""

    def _later(self, work):
        self._futures[id := next(self._ids)] = work
        return {"request_id": id}

    def _with_steps(self, steps):
        self._steps[id := next(self._ids)] = steps
        return id

    def retrieve_future(self, body):
        return self._futures[body["request_id"]]()

    def healthz(self, body):
        return {"status": "ok"}

    def client(self, body):
        return {}

    sessions = session_heartbeat = cancel_future = client

    def create_session(self, body):
        return {"session_id": next(self._ids)}

    def create_sampling_session(self, body):
        self.sampled_from.append(path := body.get("model_path"))
        steps = self.checkpoints[path] if path else 0
        return {"sampling_session_id": self._with_steps(steps)}

    def samplers(self, id):
        return {"sampler_id": id, "base_model": "base"}

    def weights_info(self, body):
        return {"base_model": "base", "is_lora": True, "lora_rank": 8}

    def create_model(self, body):
        id = self._with_steps(0)
        return self._later(lambda: {"model_id": id})

    def get_info(self, body):
        return {"model_id": body["model_id"], "model_data": {"model_name": "base"}}

    def asample(self, body):
        tokens = self.say(self._steps[body["sampling_session_id"]], body)
        ids, logprobs = array("i", tokens).tobytes(), array("f", [-1] * len(tokens)).tobytes()
        response = proto.SampleResponse(sequences=[proto.SampledSequence(tokens=ids, logprobs=logprobs)])
        return {**self._later(lambda: response), "sample_sequence_ids": [next(self._ids)]}

    def forward_backward(self, data):
        """Every probability is as it was when sampled, so a token's loss is minus its advantage."""
        request = proto.ForwardBackwardRequest.FromString(data)
        self.batches.append(request)
        loss = -sum(sum(array("f", each.loss_fn_inputs["advantages"].dense)) for each in request.data)
        output = proto.ForwardBackwardOutput(loss_fn_output_type="scalar", metrics={"loss:sum": loss})
        return self._later(lambda: output)

    def optim_step(self, body):
        self._steps[body["model_id"]] += 1
        return self._later(lambda: self.before_step() or {})

    def _spelt(self, path):
        return path.replace("/sampler_weights", "") if self.is_skyrl else path

    def _save(self, body, kind):
        path = self._spelt(f"tinker://{body['model_id']}/{kind}/{body['path']}")
        self.checkpoints[path] = self._steps[body["model_id"]]
        return self._later(lambda: {"path": path})

    def save_weights(self, body):
        return self._save(body, "weights")

    def save_weights_for_sampler(self, body):
        return self._save(body, "sampler_weights")

    def load_weights(self, body):
        assert body["optimizer"]
        if self.is_skyrl and "model_id" not in body:
            raise ValueError("model_id is required.")
        id = body.get("model_id") or f"{body['session_id']}:train:{body['model_seq_id']}"
        self._steps[id] = self.checkpoints[body["path"]]
        return self._later(lambda: {"model_id": id})

    def training_runs(self, rest):
        del self.checkpoints[self._spelt(f"tinker://{rest.replace('/checkpoints', '')}")]
        return {}
