"""Converting between messages and token ids.

Decoding a reply and encoding it again need not give the ids that were sampled. So a reply keeps its ids, with
those of the prompt since the reply before, and later prompts are built on them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from shepherd.errors import ModelError
from shepherd.models import textcalls
from shepherd.models.dialects.images import without_images
from shepherd.models.protocol import Notices, Reply, Request
from shepherd.models.wire import Json, parsed
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, ToolSpec, Usage
from shepherd.trace.storage.objects import digest

_FORMAT = "hf"
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Prompt(NamedTuple):
    earlier: list[int]
    """Every token up to the end of the last reply that this tokenizer's model sampled."""
    new: list[int]
    context: bytes
    """A digest of the tokenizer, the tools and the messages."""


def _extended(context: bytes, message: Message) -> bytes:
    return digest(context + codec.encode(message))


def _seal(context: bytes, reply: Message) -> str:
    """A digest that ties kept token ids to one reply in one context. If either is edited, the ids no longer apply."""
    return _extended(context, replace(reply, raw={})).hex()[:16]


def _without_thinking(text: str, is_opened: bool) -> str:
    """The reply proper. A call that a model only thought of is none. Some templates open the thinking themselves."""
    if not (is_opened or text.lstrip().startswith("<think>")):
        return text
    return text.partition("</think>")[2].lstrip()


def _call(written: str, tools: Sequence[ToolSpec]) -> ToolCall:
    """From the inside of a `<tool_call>`: JSON, or the `<function=NAME>` tags of Qwen3.5 and Qwen3-Coder."""
    if (
        written.lstrip().startswith("<function=")
        and (found := textcalls.find(written, tools))
        and found.calls
    ):
        return found.calls[0]
    call = parsed(written)
    arguments = codec.encode(call.get("arguments", {})).decode() if call else written
    return ToolCall(str(call.get("name", "")), arguments)


def as_text(request: Request, notices: Notices) -> Request:
    """The request without what a prompt of token ids cannot carry."""
    if request.effort:
        notices.left_out(request, "the option effort", "its prompt is made from the chat template alone")
    if any(message.images for message in request.messages):
        notices.left_out(request, "the images", "its prompt is made of text alone")
        return without_images(request)
    return request


class Prompter:
    def __init__(self, name: str, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ModelError(f"{name} has no chat template.", hint="Choose an instruction-tuned model.")
        self._name = name
        self._tokenizer = tokenizer
        self._identity = digest(
            codec.encode((tokenizer.chat_template, sorted(tokenizer.get_vocab().items())))
        )

    def encode(self, request: Request) -> Prompt:
        if request.tools and "<tool_call>" not in str(self._tokenizer.chat_template):
            raise ModelError(
                f"{self._name} does not call tools in the <tool_call> form.",
                hint="Run the task anew with the option text_mode=True.",
            )
        context = digest(self._identity + codec.encode(request.tools))
        earlier: list[int] = []
        last = None
        for number, message in enumerate(request.messages):
            if (kept := message.raw.get(_FORMAT)) and kept["seal"] == _seal(context, message):
                del earlier[kept["offset"] :]
                earlier += kept["prompt"] + kept["sampled"]
                last = number
            context = _extended(context, message)
        turns = [_turn(message) for message in request.messages]
        if last is not None:
            # What the template writes after the last reply is found by putting a marker in the reply's place.
            marker = context.hex()
            marked = [*turns[:last], {"role": "assistant", "content": marker}, *turns[last + 1 :]]
            _, found, rest = self._render(marked, request).partition(marker)
            if found:
                new = self._ids(rest)
                if new[:1] == earlier[-1:] and new[0] in self._tokenizer.added_tokens_decoder:
                    del new[0]  # The model wrote the end of its turn itself.
                return Prompt(earlier, new, context)
        return Prompt([], self._ids(self._render(turns, request)), context)

    def _render(self, turns: Sequence[Json], request: Request) -> str:
        tools = [{"type": "function", "function": asdict(tool)} for tool in request.tools] or None
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, tools=tools, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template raises what it likes.
            raise ModelError(
                f"The chat template of {self._name} rejects this conversation ({error}).",
                hint="Use another model.",
            ) from None
        return text

    def _ids(self, text: str) -> list[int]:
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def reply(self, request: Request, prompt: Prompt, sampled: list[int], ended: bool) -> Message:
        text = self.decode(sampled[:-1] if ended else sampled)
        text = _without_thinking(text, self.decode(prompt.new[-16:]).rstrip().endswith("<think>"))
        calls = []
        if request.tools:
            for number, written in enumerate(_TOOL_CALL.findall(text)):
                calls.append(replace(_call(written, request.tools), id=f"call_{request.turn}_{number}"))
            text = _TOOL_CALL.sub("", text).strip()
        message = Message("assistant", text, tuple(calls))
        kept = {"offset": len(prompt.earlier), "prompt": prompt.new, "sampled": sampled}
        return replace(message, raw={_FORMAT: {"seal": _seal(prompt.context, message), **kept}})

    def recorded(
        self,
        request: Request,
        prompt: Prompt,
        sampled: list[int],
        logprobs: list[float],
        ended: bool,
        cached: int,
    ) -> Reply:
        """The reply with all that training needs."""
        return Reply(
            self.reply(request, prompt, sampled, ended),
            Usage(len(prompt.earlier) + len(prompt.new), len(sampled), cached, calls=1),
            "" if ended else "length",
            {
                "prompt_offset": len(prompt.earlier),
                "new_prompt_token_ids": prompt.new,
                "completion_token_ids": sampled,
                "logprobs": logprobs,
            },
        )

    def forced(self, request: Request) -> Reply:
        """The reply that the request dictates, with the token that ends a turn. Its logprobs are all zero."""
        marker = self._identity.hex()
        said = [{"role": "user", "content": "."}, {"role": "assistant", "content": marker}]
        ending = self._ids(self._render(said, request).partition(marker)[2])[:1]
        tokens = self._ids(request.forced or "") + (ending or [self._tokenizer.eos_token_id])
        reply = self.recorded(request, self.encode(request), tokens, [0.0] * len(tokens), True, 0)
        return Reply(reply.message, info={**reply.info, "forced": True})


def _turn(message: Message) -> Json:
    turn: Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": parsed(call.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn
