"""A model behind an HTTP API: one call, with its retries, and the error that explains a failure."""

from __future__ import annotations

import re
from asyncio import sleep
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

from shepherd.errors import ModelError, ShepherdError, with_status
from shepherd.models import sdks, streams, user_models
from shepherd.models.adapting import adapted
from shepherd.models.caching import Warmup
from shepherd.models.dialects.base import ClientDialect, Dialect
from shepherd.models.dialects.images import without_images
from shepherd.models.dialects.table import CLIENT_DIALECTS
from shepherd.models.endpoint import shown
from shepherd.models.faults import Fault, detail_of
from shepherd.models.prices import priced
from shepherd.models.protocol import Notices, Reply, Request, context_full
from shepherd.models.providers import CUTS_PROMPTS, Profile
from shepherd.models.retries import Backoff
from shepherd.models.streams import StreamCut
from shepherd.models.wire import Json, merged
from shepherd.trace import codec

MoreFields = Callable[[Dialect], Json]
"""Gives more fields for a request in that wire format."""

_BEFORE_READING = ("ping", "response.created", "response.queued", "response.in_progress")
"""Events that a server may send before it has read the prompt."""
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-amz-security-token")
_ABOUT_IMAGES = re.compile(r"image|multi-?modal|vision", re.IGNORECASE)


class Hosted:
    has_dialect: ClassVar[bool] = True
    """Whether its requests are in one of the wire formats."""

    def __init__(self, name: str, profile: Profile) -> None:
        self.name = name
        self.provider, _, self.model = name.partition(":")
        self.profile = profile
        """It gains the rules that the server has made known by refusing a request."""
        self._sdk, self.client, self._endpoint = sdks.connect(name, profile)
        self._warmup = Warmup()
        self._notices = Notices(name)

    @classmethod
    def named(cls, name: str, profile: Profile) -> Self:
        return cls(name, profile)

    def dialect(self, request: Request, profile: Profile | None = None) -> ClientDialect:
        profile = profile or self.profile
        return CLIENT_DIALECTS[
            profile.tools_dialect if request.tools and profile.tools_dialect else profile.dialect
        ]

    def body(self, request: Request, profile: Profile, more: MoreFields) -> Json:
        dialect, extra = self.dialect(request, profile), dict(request.extra)
        for name, usual in profile.cache_marker.items():  # In `extra`, it stands for each of the markers.
            if name in extra:
                value = extra.pop(name)
                profile = replace(profile, cache_marker=merged({name: usual}, {name: value}))
        fields = dialect.body(request, profile)
        fields = {
            name: each for name, each in fields.items() if each is not None and name not in profile.omitted
        }
        for patch in (
            profile.tools_fields if request.tools else {},
            more(dialect),
            dialect.effort_fields(request.effort, profile),
            extra,
        ):
            fields = merged(fields, patch)
        return fields

    async def complete(self, request: Request, more: MoreFields = lambda dialect: {}) -> Reply:
        profile, backoff = self.profile, Backoff(self.profile.wait)
        async with self._warmup.turn(request) as begun:
            while True:
                body = codec.encodable(self.body(request, profile, more))
                try:
                    reply = await self._attempt(request, profile, body, begun)
                except Fault as fault:
                    detail = self._endpoint.redact(fault.detail, fault.tokens)
                    if fault.is_context_full:
                        raise context_full(self.name, detail) from None
                    if (changed := adapted(profile, body, fault)) != profile:
                        profile = changed
                    elif _refuses_images(request, fault):
                        request = without_images(request)
                        self._notices.left_out(request, "the images", detail)
                    elif (seconds := backoff.after(fault)) is not None:
                        self._show_wait(request, fault, detail, seconds, backoff)
                        await sleep(seconds)
                    else:
                        raise with_status(self._explained(fault, detail, backoff), fault.status) from None
                else:
                    self.profile = profile
                    return self._with_omissions(reply, request)

    def _with_omissions(self, reply: Reply, request: Request) -> Reply:
        """Tells the user and the trace of each option that the server did not get."""
        lacking = {*self.dialect(request).lacks, *self.profile.omitted} - request.extra.keys()
        omitted = [
            name for name in ("temperature", "seed") if name in lacking and getattr(request, name) is not None
        ]
        for name in omitted:
            self._notices.left_out(request, f"the option {name}", "its API has none, or refuses it")
        if request.tools and self.profile.tools_fields:
            self._notices.left_out(
                request, "to reason", "with tools that needs /v1/responses, which is not served"
            )
        return replace(reply, info={**reply.info, "omitted": omitted}) if omitted else reply

    async def _attempt(
        self, request: Request, profile: Profile, body: Json, begun: Callable[[], None]
    ) -> Reply:
        try:
            return await self.exchange(request, profile, body, begun)
        except StreamCut as error:
            raise Fault(200, error.args[0]) from None
        except self._sdk.APIStatusError as error:
            sent = error.response.request.headers
            tokens = tuple(sent[name].rpartition(" ")[2] for name in _CREDENTIAL_HEADERS if name in sent)
            raise Fault(error.status_code, error.body, error.response.headers, tokens) from None
        except self._sdk.APIConnectionError as error:
            raise Fault(0, str(error.__cause__ or "") or str(error)) from None
        except (ShepherdError, Warning):
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = (
                f"sent a reply that is not in this API's format ({type(error).__name__}: {detail_of(error)})"
            )
            raise self.error(problem, f"Check that {profile.url_name} is right") from None
        except Exception as error:  # The cloud SDKs pass on the errors of their own login libraries.
            raise self.error(
                f"could not be called ({type(error).__name__}: {detail_of(error)})", "Check your login"
            ) from None

    async def exchange(
        self, request: Request, profile: Profile, body: Json, begun: Callable[[], None]
    ) -> Reply:
        """Send the request once. `begun` is to be called when the server has read the prompt."""
        dialect, on_text = self.dialect(request, profile), request.on_text or (lambda _: None)
        async with dialect.send(self.client, self.model, body) as http:
            if "event-stream" in http.headers.get("content-type", "") or (
                data := await _whole(http)
            ).lstrip().startswith((b"data:", b"event:", b":")):
                response = await _gathered(dialect, http, begun, on_text)
                reply = dialect.read(response, request)
            else:  # Some servers never stream.
                if streams.is_error(response := codec.decode(data)):
                    raise StreamCut(response)
                reply = dialect.read(response, request)
                on_text(reply.message.content)
        self._check_prompt_was_read(request, response, reply)
        return replace(reply, usage=priced(self.name, reply.usage, response))

    def _check_prompt_was_read(self, request: Request, response: Json, reply: Reply) -> None:
        """A word is at least one token, so a server that read fewer tokens than there are words has cut the prompt."""
        if response.get("system_fingerprint") in CUTS_PROMPTS:
            words = sum(len(re.findall(r"\w+", message.content)) for message in request.messages)
            if 0 < reply.usage.input_tokens < words:
                read = f"the server cut a prompt of {words} words to {reply.usage.input_tokens} tokens"
                raise context_full(self.name, f"{read}; OLLAMA_CONTEXT_LENGTH sets its context")

    def _show_wait(
        self, request: Request, fault: Fault, detail: str, seconds: float, backoff: Backoff
    ) -> None:
        if request.on_outage:
            request.on_outage(f"{self.name} {_problem(fault, detail)}")
        if request.on_notice:
            request.on_notice(
                f"{self.name} {_problem(fault, detail)}. Trying again in {seconds:.1f} s"
                + (
                    f" ({backoff.waited:.0f} s of at most {self.profile.wait:.0f} s)."
                    if fault.is_busy
                    else "."
                )
            )

    def _explained(self, fault: Fault, detail: str, backoff: Backoff) -> ModelError:
        if (categories := fault.filtered_for) is not None:
            return ModelError(
                f"The content filter of {self.name} refused the prompt ({', '.join(categories) or detail}).",
                hint="It would do so again: fork before that step, or resume with another model.",
            )
        return self.error(_problem(fault, detail, backoff.tries), self._advice(fault))

    def _advice(self, fault: Fault) -> str:
        url_name = self.profile.url_name
        if fault.is_out_of_credit:
            return "Add credit to the account"
        if fault.is_busy or fault.status >= 500:
            return "Wait a while"
        if fault.status in (401, 403):
            if self._endpoint.key or (self.profile.needs_key and self._endpoint.key_name):
                return f"Check {self._endpoint.key_name}"
            return (
                f"Check your login, or {self._endpoint.key_name or f'key_variable in {user_models.path()}'}"
            )
        return {
            0: f"Check that the server is up and that {url_name} is right",
            200: "Check the server",
            404: f"Check the model's name and {url_name}",
        }.get(fault.status, "Change or take off the option at fault (--unset NAME, or null in extra)")

    def error(self, problem: str, advice: str) -> ModelError:
        address = self._endpoint.address or shown(str(self.client.base_url))
        return ModelError(
            self._endpoint.redact(f"{self.name} at {address} {problem}."), hint=f"{advice}, then resume."
        )

    async def close(self) -> None:
        await self.client.close()


def _problem(fault: Fault, detail: str, tries: int = 1) -> str:
    if fault.status == 200:
        return f"broke off its reply{f' {tries} times' if tries > 1 else ''} ({detail})"
    return f"answered {fault.status} ({detail})" if fault.status else f"cannot be reached ({detail})"


def _refuses_images(request: Request, fault: Fault) -> bool:
    """An image stays in its conversation, so one that the server cannot read would stop the run for good."""
    has_images = any(message.images for message in request.messages)
    is_refusal = fault.status in (400, 404, 422, 500) and fault.filtered_for is None
    return has_images and is_refusal and bool(_ABOUT_IMAGES.search(fault.detail))


async def _whole(http: Any) -> bytes:
    try:
        return bytes(await http.read())
    except Exception as error:  # The HTTP library's errors come through the SDKs unwrapped here.
        raise StreamCut(error) from error


async def _gathered(
    dialect: Dialect, http: Any, begun: Callable[[], None], on_text: Callable[[str], None]
) -> Json:
    """A connection that breaks after the reply's end has lost nothing."""
    broken: list[str] = []

    async def events() -> AsyncIterator[Json]:
        try:
            async for block in streams.blocks(http.iter_bytes()):
                for event in streams.events_in(block):
                    if streams.is_error(event):
                        raise StreamCut(event)
                    if event.get("type") not in _BEFORE_READING:
                        begun()
                    yield event
        except StreamCut:
            raise
        except ValueError as error:
            raise StreamCut(f"an event cannot be read: {error}") from error
        except Exception as error:
            broken.append(str(error) or type(error).__name__)

    try:
        return await dialect.gather(events(), on_text)
    except StreamCut as error:
        raise StreamCut(broken[0]) if broken else error from None
