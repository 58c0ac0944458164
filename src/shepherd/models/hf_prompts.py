"""Converting between messages and token ids.

Decoding a reply and encoding it again need not give the ids that were sampled. So a reply keeps its ids, with
those of the prompt since the reply before, and later prompts are built on them. Where the chat template drops the
thinking of an earlier reply, the prompt is encoded afresh without it, as it would be when the model is deployed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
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
_PLAIN_CALL = re.compile(r"([\w.-]+) (?=\{)")
"""The start of a call as a transcript shows it: the tool's name, and then its arguments as JSON."""
_SAMPLE = ToolCall("probe", '{"text":"a b\\nc"}', "call_0")
_SAMPLE_TOOL = ToolSpec("probe", "", {"type": "object", "properties": {"text": {"type": "string"}}})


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


def _calls_in(text: str, tools: Sequence[ToolSpec]) -> tuple[str, list[ToolCall]]:
    """The prose and the calls of a reply that another model wrote, in any known form or in a transcript's."""
    if (found := textcalls.find(text, tools)) and found.calls:
        return "", found.calls
    names, calls, prose, end = {tool.name for tool in tools}, list[ToolCall](), text, 0
    for start in _PLAIN_CALL.finditer(text):
        if start[1] in names and start.start() >= end:
            with suppress(ValueError):
                arguments, end = json.JSONDecoder(strict=False).raw_decode(text, start.end())
                prose = prose if calls else text[: start.start()].strip()
                calls.append(ToolCall(start[1], codec.encode(arguments).decode()))
    return prose, calls


def as_text(request: Request, notices: Notices) -> Request:
    """The request without what a prompt of token ids cannot carry."""
    if request.effort:
        notices.left_out(request, "the option effort", "its prompt is made from the chat template alone")
    if any(message.images for message in request.messages):
        notices.left_out(request, "the images", "its prompt is made of text alone")
        return without_images(request)
    return request


def turn_seed(request: Request, prompt: Sequence[int]) -> int | None:
    """The seed for a server. The prompt's length is part of it, so that each turn draws other numbers."""
    return None if request.seed is None else (request.seed + 1_000_003 * len(prompt)) % 2**31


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
        if request.tools and not self._reads_own_calls:
            raise ModelError(
                f"The chat template of {self._name} writes tool calls in a form that Shepherd cannot read back.",
                hint="Run the task anew with the option text_mode=True, or use another model.",
            )
        context = digest(self._identity + codec.encode(request.tools))
        earlier: list[int] = []
        sampled: dict[int, list[int]] = {}  # The ids of each reply that `earlier` holds, by its place.
        for number, message in enumerate(request.messages):
            if (kept := message.raw.get(_FORMAT)) and kept["seal"] == _seal(context, message):
                del earlier[kept["offset"] :]
                earlier += kept["prompt"] + kept["sampled"]
                sampled = {**(sampled if kept["offset"] else {}), number: kept["sampled"]}
            context = _extended(context, message)
        turns = [_turn(message) for message in request.messages]
        if sampled and not self._drops_thinking(turns, sampled, request):
            # What the template writes after the last reply is found by putting a marker in the reply's place.
            last, marker = max(sampled), context.hex()
            marked = [*turns[:last], {"role": "assistant", "content": marker}, *turns[last + 1 :]]
            _, found, rest = self._render(marked, request).partition(marker)
            if found:
                new = self._ids(rest)
                if new[:1] == earlier[-1:] and self.is_special(new[0]):
                    del new[0]  # The model wrote the end of its turn itself.
                return Prompt(earlier, new, context)
        return Prompt([], self._ids(self._render(turns, request)), context)

    def _drops_thinking(self, turns: list[Json], sampled: dict[int, list[int]], request: Request) -> bool:
        """Whether the template leaves out what one of these replies thought. The earliest is the first to lose it."""
        first = next((number for number, ids in sampled.items() if "</think>" in self.decode(ids)), None)
        if first is None:
            return False
        marker, reply = self._identity.hex(), turns[first]
        thoughtful = (  # A template takes the thinking either from the text, or from a field of its own.
            {**reply, "content": f"<think>\n{marker}\n</think>\n\n{reply['content']}"},
            {**reply, "reasoning_content": marker},
        )
        return not any(
            marker in self._render([*turns[:first], each, *turns[first + 1 :]], request)
            for each in thoughtful
        )

    def is_special(self, token: int) -> bool:
        return token in self._special

    @cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens_decoder)

    @cached_property
    def endings(self) -> list[int]:
        """The tokens that end a reply: the template's own first, if that is a special one."""
        own = self._ending(Request(()))
        return list(dict.fromkeys(filter(self.is_special, [own, self._tokenizer.eos_token_id])))

    def _ending(self, request: Request) -> int:
        """The first token that the template writes after a reply."""
        marker = self._identity.hex()
        said = [{"role": "user", "content": "."}, {"role": "assistant", "content": marker}]
        after = self._ids(self._render(said, request).partition(marker)[2])
        return after[0] if after else int(self._tokenizer.eos_token_id)

    @cached_property
    def _reads_own_calls(self) -> bool:
        written = _TOOL_CALL.findall(self._written("", [_SAMPLE], Request((), (_SAMPLE_TOOL,))))
        calls = [_call(each, [_SAMPLE_TOOL]) for each in written]
        return [(call.name, parsed(call.arguments)) for call in calls] == [
            (_SAMPLE.name, parsed(_SAMPLE.arguments))
        ]

    def _written(self, prose: str, calls: list[ToolCall], request: Request) -> str:
        """A reply with these calls, as the template writes one. If it writes no calls, they are given as JSON."""
        marker = self._identity.hex()
        said = [{"role": "user", "content": "."}, _turn(Message("assistant", marker, tuple(calls)))]
        text = self._render(said, request).partition(marker)[2]
        if (end := text.rfind("</tool_call>")) >= 0:
            return (prose + text[: end + len("</tool_call>")]).lstrip()
        objects = (json.dumps({"name": call.name, "arguments": parsed(call.arguments)}) for call in calls)
        return "\n".join(filter(None, [prose, *(f"<tool_call>\n{each}\n</tool_call>" for each in objects)]))

    def _is_thinking(self, prompt: Prompt) -> bool:
        return self.decode(prompt.new[-16:]).rstrip().endswith("<think>")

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
        text = _without_thinking(text, self._is_thinking(prompt))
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
        """The reply that the request dictates, with the token that ends a turn. Its logprobs are all zero.

        Its calls are written in this model's own form, whichever they came in.
        """
        prompt, text = self.encode(request), request.forced or ""
        prose, calls = _calls_in(text, request.tools) if request.tools else (text, [])
        text = self._written(prose, calls, request) if calls else text
        if self._is_thinking(prompt) and "</think>" not in text:
            text = f"</think>\n\n{text}"
        tokens = [*self._ids(text), self._ending(request)]
        reply = self.recorded(request, prompt, tokens, [0.0] * len(tokens), True, 0)
        return Reply(reply.message, info={**reply.info, "forced": True})


@lru_cache(maxsize=4)
def served_prompter(name: str, source: str) -> Prompter:
    """For a model at a server. `source` is the hub name or folder of its tokenizer."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"The tokenizer of {name} cannot be loaded ({reason}).",
            hint="Install transformers and jinja2, and give the served model's hub name or folder.",
        ) from None
    return Prompter(name, tokenizer)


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
