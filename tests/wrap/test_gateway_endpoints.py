"""What agents ask of a provider beside replies: token counts, model lists and compaction. Also compressed bodies."""

import gzip
import json
import zlib

import zstandard
from helpers import commits
from model_server import KEY, Raw
from wrapping import HI, get, post, send

CALL = {"model": "m", "max_tokens": 9, "messages": HI}
COUNT = post("/v1/messages/count_tokens", CALL)


async def test_counts_and_lists_go_to_the_provider_unrecorded(root, server):
    server.script = ["Done."]
    counted, listed, _ = await send(root, COUNT, get("/v1/models"), post("/v1/messages", CALL))
    assert json.loads(counted[1])["input_tokens"] == 42 and "listed" in listed[1]
    (_, counting), (_, listing) = server.lookups
    assert (counting["x-api-key"], listing["authorization"]) == (KEY, f"Bearer {KEY}")
    assert len(commits(root, "model.intent")) == 1


async def test_they_are_answered_here_if_the_provider_is_not_to_see_the_text(root, server):
    server.script = ["Done."]
    requests = COUNT, get("/v1/models", anthropic_version="2023-06-01"), post("/v1/messages", CALL)
    counted, listed, _ = await send(root, *requests, model="openai:other")
    assert json.loads(counted[1]) == {"input_tokens": len(json.dumps(CALL)) // 4}
    assert [each["id"] for each in json.loads(listed[1])["data"]] == ["openai:other"]

    async def allow(intent):
        return None

    with root.intercept(allow):
        assert (await send(root, COUNT, post("/v1/messages", CALL)))[0] == counted
    assert not server.lookups


async def test_a_compressed_body_is_recorded_and_a_broken_one_refused(root, server):
    server.script = ["Done."]
    data = json.dumps(CALL).encode()
    packed = {"zstd": zstandard.compress(data), "gzip": gzip.compress(data), "deflate": zlib.compress(data)}
    good = [post("/v1/messages", body, content_encoding=name) for name, body in packed.items()]
    bad = [post("/v1/messages", data, content_encoding=name) for name in ("zstd", "br")]
    answers = await send(root, *good, *bad)
    assert [status for status, _ in answers] == [200, 200, 200, 400, 400]
    assert server.sent == [data] * 3 and commits(root, "model.intent")[0].event.messages[0].content == "Hi."


async def test_a_compaction_is_a_recorded_call_on_any_model(root, server):
    request = post("/v1/responses/compact", {"model": "m", "input": HI})
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    usage = {"input_tokens": 7, "output_tokens": 3}
    server.script = [Raw(200, {"id": "1", "object": "response.compaction", "output": [item], "usage": usage})]
    [(_, own)] = await send(root, request)
    assert json.loads(own)["output"] == [item] and server.paths == ["/v1/responses/compact"]
    assert commits(root, "model.outcome")[0].usage.output_tokens == 3

    server.script = lambda body: "They said hello."
    [(_, made)] = await send(root, request, model="anthropic:other")
    await send(root, post("/v1/responses", {"model": "m", "input": json.loads(made)["output"]}))
    assert [each["role"] for each in server.requests[-1]["input"]] == ["user", "user"]
    assert "They said hello." in server.requests[-1]["input"][-1]["content"]
