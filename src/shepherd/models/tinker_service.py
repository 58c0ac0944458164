"""The connection to a server that speaks the Tinker API: the hosted service, or SkyRL. Needs the `tinker` extra."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, ClassVar

import aiohttp

from shepherd.errors import ModelError, with_status
from shepherd.extras import needed
from shepherd.models.endpoint import Endpoint
from shepherd.models.faults import detail_of
from shepherd.models.providers import Profile
from shepherd.models.wire import Json, parsed

_NO_KEY = "tml-none"
"""The SDK wants a key of this form even for a server that checks none."""
_CHECK_SECONDS = 5.0
_CLOSE_SECONDS = 5.0


class RequestRefused(ModelError):
    status = 0
    """The HTTP status, if there was one."""


class TinkerSession:
    """A session at the server. All who use one server in a process share it: each calls `open`, and later `close`."""

    _open: ClassVar[dict[tuple[str, str], TinkerSession]] = {}

    def __init__(self, endpoint: Endpoint) -> None:
        self.sdk = needed("tinker", "tinker")
        self._endpoint = endpoint
        self._login = {"base_url": endpoint.url, "api_key": endpoint.key or _NO_KEY}
        self.client = self.sdk.ServiceClient(**self._login)
        self._users = 0
        self._has_answered = False

    @classmethod
    def open(cls, user: str, profile: Profile) -> TinkerSession:
        endpoint = Endpoint(user, profile)
        if (service := cls._open.get((endpoint.url, endpoint.key))) is None:
            service = cls._open[endpoint.url, endpoint.key] = cls(endpoint)
        service._users += 1
        return service

    async def close(self) -> None:
        self._users -= 1
        if not self._users:
            del self._open[self._endpoint.url, self._endpoint.key]
            with suppress(TimeoutError, self.sdk.TinkerError):  # A server ends a silent session by itself.
                await asyncio.wait_for(self.client.close("success").result_async(), _CLOSE_SECONDS)

    async def call(self, submit: Callable[[], Any], on_outage: Callable[[str], None] | None = None) -> Any:
        """The result of the SDK's future that `submit` gives.

        The SDK waits for hours, whether the server is busy or gone. So its health is checked meanwhile, and only a
        busy one is waited for without limit.
        """
        if not self._has_answered:  # The SDK's first call blocks its thread, where it cannot be cancelled.
            if problem := await self._problem():
                raise self._unreachable(problem)
            self._has_answered = True
        result, last_seen = asyncio.ensure_future(self._result(submit)), time.monotonic()
        try:
            while not (await asyncio.wait([result], timeout=_CHECK_SECONDS))[0]:
                if not (problem := await self._problem()):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen >= self._endpoint.profile.wait:
                    raise self._unreachable(problem)
                elif on_outage:
                    on_outage(self._unreachable(problem).cause)
            return result.result()
        finally:
            result.cancel()

    async def delete(self, checkpoint: str) -> None:
        """It may be gone already. SkyRL leaves the kind out of the path of weights for sampling."""
        run, *kind, name = checkpoint.removeprefix("tinker://").split("/")
        id = "/".join([*(kind or ["sampler_weights"]), name])
        try:
            await self.call(lambda: self.sdk.RestClient(**self._login).delete_checkpoint(run, id))
        except RequestRefused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def load_into(self, model: str, state: str) -> None:
        """Load a training state into a new model. SkyRL resumes only so, and the SDK no longer has this request."""
        queued = await self._post("load_weights", {"model_id": model, "path": state, "optimizer": True})
        await self._post("retrieve_future", {"request_id": queued["request_id"]})

    async def _post(self, route: str, body: Json) -> Json:
        try:
            async with aiohttp.ClientSession(
                headers={"x-api-key": self._login["api_key"]}, trust_env=True
            ) as http:
                while True:
                    async with http.post(self._url(route), json=body) as response:
                        if response.status == HTTPStatus.OK:
                            return parsed(await response.text())
                        if response.status != HTTPStatus.REQUEST_TIMEOUT:  # That says to ask again.
                            raise self._refused(detail_of(await response.text()), response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(detail_of(error)) from None

    def _url(self, route: str) -> str:
        return f"{self._endpoint.url.rstrip('/')}/api/v1/{route}"

    async def _result(self, submit: Callable[[], Any]) -> Any:
        """A refusal is never marked as one request's fault, which would leave only its rollout out of a batch."""
        try:
            return await (await asyncio.to_thread(submit)).result_async()
        except (self.sdk.APIConnectionError, self.sdk.InternalServerError) as error:
            raise self._unreachable(detail_of(error)) from None
        except (self.sdk.TinkerError, ValueError) as error:
            raise self._refused(detail_of(error), getattr(error, "status_code", 0)) from None

    async def _problem(self) -> str:
        """Why the server does not count as up, if it does not."""
        url, limit = self._url("healthz"), aiohttp.ClientTimeout(total=30)
        try:
            async with (
                aiohttp.ClientSession(timeout=limit, trust_env=True) as http,
                http.get(url) as response,
            ):
                return f"it answered {response.status}" if response.status >= 500 else ""
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(getattr(error, "os_error", "") or type(error).__name__)

    def _unreachable(self, problem: str) -> ModelError:
        advice = f"Check that it is up and that {self._endpoint.profile.url_name} is right"
        return with_status(self.error(f"cannot be reached ({problem})", advice), 503)

    def _refused(self, detail: str, status: int) -> RequestRefused:
        said = self.error(f"refused a request ({detail})", "Check the model's name and the key")
        error = RequestRefused(said.cause, hint=said.hint)
        error.status = status
        return error

    def error(self, problem: str, advice: str) -> ModelError:
        cause = self._endpoint.redact(f"The Tinker server at {self._endpoint.address} {problem}.")
        return ModelError(cause, hint=f"{advice}, then run this again.")
