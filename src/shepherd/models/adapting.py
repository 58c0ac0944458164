"""Learning a server's rules from its refusals, where its name and address did not give them away."""

from __future__ import annotations

import re
from dataclasses import replace

from shepherd.models.faults import Fault
from shepherd.models.providers import REASONED_REPLIES, SIGNED_CALLS, Profile
from shepherd.models.wire import Json

_UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unexpected|unsupported|not support|not (permitted|allowed)|extra_forbidden"
    r"|additional propert|deprecated|cannot both",
    re.IGNORECASE,
)
_DISPENSABLE = ("prompt_cache_key", "stream_options", "include", "seed", "temperature")
_LIMITS = ("max_tokens", "max_completion_tokens")
"""A server that is not in the table gets both, since it may pass over either in silence."""


def adapted(profile: Profile, body: Json, fault: Fault) -> Profile:
    """The profile under which the server should accept the request. It is the same one if there is no such."""
    said = f"{fault.detail} {fault.value_of('param') or ''}"
    if fault.status in (404, 405) and "input" in body and profile.tools_dialect:
        return replace(profile, tools_dialect=profile.dialect)  # A proxy may serve Chat Completions alone.
    if fault.status not in (400, 422):
        return profile
    if "/v1/responses" in said and "messages" in body and "tools" in body:
        if not profile.tools_dialect:
            return replace(profile, tools_dialect="openai-responses")
        return replace(profile, tools_fields={"reasoning_effort": "none"})
    if re.search(r"reasoning_content.*(passed back|missing)", said):
        return replace(profile, reply_fields=REASONED_REPLIES)
    if "missing a thought_signature" in said:
        return replace(profile, call_fields=SIGNED_CALLS)
    if not _UNKNOWN_FIELD.search(said):
        return profile
    words = set(re.findall(r"\w+", said))
    if words & profile.cache_marker.keys():
        return replace(profile, cache_marker={})
    refused = [name for name in _DISPENSABLE if name in words and name in body]
    if all(name in body for name in _LIMITS):
        refused += [name for name in _LIMITS if name in words][:1]
    return replace(profile, omitted=profile.omitted.union(refused))
