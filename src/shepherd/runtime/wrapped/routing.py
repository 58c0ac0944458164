"""Getting the answer to one of a wrapped agent's model calls: from its own provider, another model, or the record."""

from __future__ import annotations

from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from shepherd.engine import failures
from shepherd.engine.options import Options, checked_extra
from shepherd.engine.run import Step
from shepherd.errors import Denied, ModelError, with_status
from shepherd.models import registry
from shepherd.models.dialects.base import Dialect
from shepherd.models.dialects.table import DIALECTS
from shepherd.models.prices import priced
from shepherd.models.protocol import Reply
from shepherd.models.providers import Profile, profile_of
from shepherd.models.registry import ModelLike
from shepherd.models.wire import Json, merged
from shepherd.runtime import conversation
from shepherd.runtime.wrapped.exchange import Exchange
from shepherd.runtime.wrapped.gateway import Call
from shepherd.runtime.wrapped.logins import Logins
from shepherd.runtime.wrapped.lookups import Lookup
from shepherd.runtime.wrapped.translation import Translation
from shepherd.runtime.wrapped.upstream import Answer, Upstream
from shepherd.trace import codec, events, history
from shepherd.trace.info import Info
from shepherd.trace.messages import Message
from shepherd.workspace.branch import LiveBranch

_ECHOED = ("instructions", "tools")
"""Parts of the request that a response repeats, which are not stored again."""
_KEPT_BYTES = 1 << 16


def recorded_answer(step: Step[events.ModelIntent], call: Call) -> Answer:
    """What the agent is to get for an outcome that is in the log."""
    outcome, info = step.outcome(events.Outcome), step.result.info
    if outcome.error is None:
        assert isinstance(outcome, events.ModelOutcome)
        reply = Reply(outcome.message, step.result.usage, outcome.stop)
        made = partial(call.dialect.response, reply, step.commit.id[:24], call.items, call.parameters)
        echoed = {name: call.body.get(name) or empty for name, empty in info.get("echoed", {}).items()}
        return Answer(200, response={**info["response"], **echoed} if "response" in info else made())
    if "status" in info:
        kind = {"content-type": info.get("type", "application/json")}
        return Answer(
            info["status"], kind, info["body"].encode(errors="replace"), problem=outcome.error.message
        )
    if isinstance(failures.rebuild(outcome.error, trusted=False), Denied):
        return Answer.refusal(403, str(outcome.error))
    return Answer.refusal(502, outcome.error.message)


def _profile_if_own(model: ModelLike | None, dialect: Dialect) -> Profile | None:
    """The model's profile, if it is at the provider of an agent that uses this format, under the same key."""
    profile = profile_of(model) if isinstance(model, str) else None
    if profile is None or str(model).partition(":")[0] not in DIALECTS:
        return None
    is_own = (profile.variables, profile.key_names) == (dialect.api.variables, dialect.api.key_names)
    return profile if is_own and not profile.own_url else None


def _takes_format(model: str, profile: Profile, call: Call) -> bool:
    """A model that the user put in place of the agent's own may take tools only in another format."""
    is_agents_own = model.partition(":")[2] == call.parameters.get("model")
    return (
        is_agents_own
        or profile.tools_dialect in ("", call.dialect.name)
        or not call.dialect.tools(call.items)
    )


class ModelRouter:
    def __init__(self, options: Options, branch: LiveBranch, script: str) -> None:
        self._options = options
        self._branch = branch
        self._model = options.get("model") or branch.policy.named
        self._upstream = Upstream(Logins(branch, script))
        self._dropped: set[tuple[str, str]] = set()

    async def close(self) -> None:
        await self._upstream.close()

    def _is_guarded(self) -> bool:
        return any(each.active for each in self._branch.policy.interceptors)

    async def look_up(self, lookup: Lookup) -> web.Response:
        """A text to count goes to the agent's provider only if its calls do, and no interceptor might hold it back."""
        is_elsewhere = self._model is not None and not _profile_if_own(self._model, DIALECTS[lookup.api])
        if is_elsewhere or (lookup.is_count and self._is_guarded()):
            return web.json_response(lookup.own_answer(registry.name_of(self._model)))
        answer = await self._upstream.look_up(lookup)
        return web.Response(status=answer.status, headers=answer.headers, body=answer.data)

    def name(self, call: Call) -> str:
        return registry.name_of(self._model) or f"{call.dialect.name}:{call.parameters.get('model')}"

    def _own_settings(self, call: Call) -> dict[str, Any]:
        parameters = call.dialect.flattened(call.parameters)
        given = {"max_output_tokens": parameters.get("max_tokens")}
        given |= {name: parameters[key] for name, key in call.dialect.settings.items() if key in parameters}
        return {name: value for name, value in given.items() if isinstance(value, int | float)}

    def settings(self, call: Call) -> dict[str, Any]:
        """The agent's own, unless the task's options say otherwise."""
        chosen = conversation.settings_of(self._options, self._branch)
        return dict(sorted({**self._own_settings(call), **chosen}.items()))

    async def ask(
        self, step: Step[events.ModelIntent], exchange: Exchange, call: Call, *, relay: bool
    ) -> Answer:
        """Finishes the step. With `relay`, a stream may reach the agent as it comes."""
        asked = step.asked
        model: ModelLike = (
            step.intent.model if step.intent.model != asked.model else self._model or self.name(call)
        )
        settings = step.intent.settings if step.intent.settings != asked.settings else self.settings(call)
        if (profile := _profile_if_own(model, call.dialect)) and _takes_format(str(model), profile, call):
            parameters = self._parameters(call, str(model), profile, settings)
            return await self._forward(step, exchange, call, str(model), parameters, relay)
        earlier, tools = history.conversation(self._branch.log(), asked.after) if asked.after else ([], ())
        translation = partial(
            Translation, call, partial(self._warn_of, registry.name_of(model)), bool(asked.after)
        )
        try:
            await conversation.complete(model, settings, earlier, tools, step, translation)
        except ModelError as error:
            step.fail(error)
        return recorded_answer(step, call)

    def _warn_of(self, model: str, dropped: list[str]) -> None:
        if new := [each for each in dict.fromkeys(dropped) if (model, each) not in self._dropped]:
            self._dropped |= {(model, each) for each in new}
            self._branch.session.observer.warn(
                f"{model} answers in place of the agent's own model, and does not get these parts of its "
                f"request: {', '.join(new)}."
            )

    def _parameters(self, call: Call, model: str, profile: Profile, settings: dict[str, Any]) -> Json:
        dialect, own = call.dialect, self._own_settings(call)
        parameters = dict(dialect.metered(call.parameters))
        if model != f"{dialect.name}:{parameters.get('model')}":
            parameters["model"] = model.partition(":")[2]
        for name, key in dialect.settings.items():
            if settings.get(name) == own.get(name):
                continue
            if dialect.refuses(name, call.headers):
                self._leave_out(model, name)
                continue
            group, _, key = key.rpartition(".")
            if group:
                parameters[group] = {**(parameters.get(group) or {}), key: settings.get(name)}
            else:
                key = "max_tokens" if name == "max_output_tokens" and "max_tokens" in parameters else key
                parameters[key] = settings.get(name)
        parameters = merged(parameters, dialect.effort_fields(settings.get("effort"), profile))
        return merged(parameters, checked_extra(settings.get("extra", {})))

    def _leave_out(self, model: str, option: str) -> None:
        if (model, option) not in self._dropped:
            self._dropped.add((model, option))
            self._branch.session.observer.notice(
                f"{model} does not get the option {option} (its API has none)."
            )

    async def _forward(
        self,
        step: Step[events.ModelIntent],
        exchange: Exchange,
        call: Call,
        model: str,
        parameters: Json,
        relay: bool,
    ) -> Answer:
        """The provider gets the agent's own bytes, unless something has to differ."""
        branch, dialect, body = self._branch, call.dialect, call.data
        items = dialect.for_provider(exchange.upstream(call.items))
        if parameters != call.parameters or items != call.items:
            body = codec.encode(codec.encodable(dialect.join(items, parameters)))
        with branch.policy.spending(model) as spent:
            answer = await self._upstream.send(
                call,
                dialect.target(parameters),
                body,
                relay=relay,
                guarded=self._is_guarded(),
                on_text=partial(branch.session.observer.text, branch.name),
            )
            spent += [priced(model, answer.reply.usage, answer.response)] if answer.reply else []
        info: Info = {"model": model}
        if spent:
            info["usage"] = msgspec.to_builtins(spent[0])
        if answer.reply and call.gone:
            answer.reply, answer.cut, answer.problem = None, True, "The reply was cut (the agent hung up)."
        if answer.reply:
            response = {name: value for name, value in answer.response.items() if name not in _ECHOED}
            echoed: dict[str, Any] = {
                name: [] if name == "tools" else None for name in _ECHOED if name in answer.response
            }
            info |= {"response": response, "response_id": response.get("id")}
            if echoed:
                info["echoed"] = echoed
            step.finish(events.ModelOutcome(answer.reply.message, answer.reply.stop), info=info)
            return answer
        if not answer.cut:
            body_text = answer.data[:_KEPT_BYTES].decode(errors="replace")
            info |= {
                "status": answer.status,
                "body": body_text,
                "type": answer.headers.get("content-type", ""),
            }
        error = failures.describe(with_status(ModelError(answer.problem), answer.status))
        stop = "cut" if answer.cut else ""
        step.finish(events.ModelOutcome(Message("assistant", answer.text), stop, error=error), info=info)
        return answer
