"""Images in messages and tool results, in each wire format."""

import pytest
from model_server import FORMATS, fault
from models.support import complete, turns

import shepherd as sp
from shepherd.models.dialects.table import DIALECTS

ONE, TWO = (sp.ImageContent.of(b"\x89PNG\r\n\x1a\n" + data) for data in (b"one", b"two"))
MESSAGES = [
    sp.Message("user", "Like this.", images=(ONE,)),
    sp.Message("assistant", tool_calls=(sp.ToolCall("look", id="a"), sp.ToolCall("look", id="b"))),
    sp.Message("tool", "A chart.", tool_call_id="a", images=(TWO,)),
    sp.Message("tool", "Nothing.", tool_call_id="b"),
]


def chat(image):
    return {"type": "image_url", "image_url": {"url": image.data_url}}


def responses(image):
    return {"type": "input_image", "image_url": image.data_url, "detail": "auto"}


def anthropic(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image.base64}}


async def test_images_are_sent_where_the_api_takes_them(server, provider):
    server.script = lambda body: "Seen."
    await complete(f"{provider}:test", MESSAGES)
    sent = turns(server.requests[0])
    block = {"openai": chat, "openai-responses": responses, "anthropic": anthropic}[provider]
    assert sent[0]["content"][1].items() >= block(ONE).items()
    if provider == "openai":
        assert [each["role"] for each in sent[2:]] == ["tool", "tool", "user"]
        result = sent[4]["content"]
    else:
        result = sent[2]["content"][0]["content"] if provider == "anthropic" else sent[3]["output"]
    assert result[1] == block(TWO)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_the_images_that_it_writes(name):
    dialect = DIALECTS[name]
    read = dialect.messages(dialect.items(MESSAGES))
    assert [image.data for message in read for image in message.images] == [ONE.data, TWO.data]


async def test_a_model_that_refuses_images_is_told_of_them_and_so_is_the_user(server):
    server.script = lambda body: (
        fault(500, "image input is not supported") if "image_url" in str(body) else "Blind."
    )
    notices = []
    reply = await complete("openai:test", MESSAGES, on_notice=notices.append)
    assert reply.message.content == "Blind."
    assert server.sent[1].count(b"There is an image here") == 2
    assert notices == ["openai:test does not get the images (image input is not supported)."]
