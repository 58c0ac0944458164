"""Images in messages: the store holds their bytes once, and events refer to them."""

import pytest
from helpers import cli, database, png

import shepherd as sp
from shepherd.trace import codec


def showing(data, **more):
    message = sp.Message("user", "Look.", images=(sp.ImageContent.of(data),))
    return sp.events.ModelIntent(messages=(message,), **more)


def watcher(seen):
    def reply(request):
        seen.append([image.data for message in request.messages for image in message.images])
        return "Seen."

    return sp.ScriptedModel(reply)


async def test_an_image_is_stored_once_and_outlasts_gc_and_a_bundle(project, tmp_path):
    data, seen = png(noise=1_500_000), []
    async with sp.open(project, branch="work", model=watcher(seen)) as scope:
        first = await scope.emit(showing(data))
        await scope.emit(showing(data, after=first.at))
        assert max(len(codec.encode(commit.event)) for commit in scope.log()) < 1000
    assert seen == [[data], [data, data]]
    cli(project, "gc", "--grace", "0")
    cli(project, "export", "work", "--format", "bundle", "-o", bundle := tmp_path / "bundle")
    assert 1_500_000 < bundle.stat().st_size < 1_600_000
    (other := tmp_path / "other").mkdir()
    cli(other, "import", bundle)
    with sp.Store(other) as store:
        (image,) = store.messages("work")[0].images
        assert (image.media_type, image.data) == ("image/png", data)

    with database(other) as db:
        db.execute("DELETE FROM objects WHERE id = ?", (bytes.fromhex(image.blob),))
    assert image.blob in str(cli(other, "fsck", status=1))


async def test_an_interceptor_can_put_in_another_image(project):
    other, seen = png(2), []

    def swap(intent):
        return sp.Rewrite(intent.replace(messages=showing(other).messages))

    async with sp.open(project, model=watcher(seen)) as scope:
        with scope.intercept(swap):
            await scope.emit(showing(png()))
    assert seen == [[other]]


def test_a_message_without_images_is_encoded_as_it_always_was():
    assert codec.encode(sp.Message("user", "Hello.")) == b'{"role":"user","content":"Hello."}'


def test_other_data_is_refused():
    with pytest.raises(sp.InvalidValue, match="not a PNG, JPEG, GIF or WebP"):
        sp.ImageContent.of(b"<svg/>")
