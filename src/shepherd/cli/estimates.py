"""`--estimate`: what a command would spend on models, from stated guesses of what one run takes."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

from shepherd.cli import terminal
from shepherd.cli.terminal import say, say_json
from shepherd.errors import InvalidValue
from shepherd.meta.optimizer import gate, sites
from shepherd.models import registry
from shepherd.models.prices import priced
from shepherd.runtime.task import Task
from shepherd.trace.messages import Usage

_AGENT_TURNS, _PROPOSER_TURNS, _SUPERVISOR_CALLS, _POLLING_CALLS = 30, 15, 5, 60
_PROMPT_TOKENS, _TOKENS_A_TURN, _REPLY_TOKENS = 3000, 1000, 300
_QUESTION = Usage(input_tokens=1000, output_tokens=500, calls=1)
_ADVICE = Usage(input_tokens=20_000, output_tokens=_REPLY_TOKENS, calls=1)


class Item(NamedTuple):
    what: str
    model: str | None
    runs: int
    each: Usage


def agent_run(turns: int | None) -> Usage:
    """Each call repeats the conversation so far, which the provider has cached."""
    turns = min(turns or _AGENT_TURNS, _AGENT_TURNS)
    prompts = [_PROMPT_TOKENS + turn * _TOKENS_A_TURN for turn in range(turns)]
    return Usage(
        input_tokens=sum(prompts),
        output_tokens=turns * _REPLY_TOKENS,
        cached_tokens=sum(prompts[:-1]),
        calls=turns,
    )


def for_eval(args: Namespace, agent: Task | str, suites: Mapping[str, Sized]) -> list[Item]:
    items = []
    for setting, examples in suites.items() if isinstance(agent, Task) else ():
        trials = len(examples) * args.attempts
        runs = trials * {"": 1, "solo": 2, "parallel": 2, "coop": 2, "supervised": 3}[setting]
        items.append(Item(f"{setting} agents".strip(), args.model, runs, agent_run(args.max_turns)))
        if setting == "supervised" and args.supervisor:
            calls = _POLLING_CALLS if args.policy == "polling" else _SUPERVISOR_CALLS
            items.append(Item("supervisor", args.supervisor, trials * calls, agent_run(1)))
    return items


def for_optimize(args: Namespace, source: str, splits: Mapping[str, Sized]) -> list[Item]:
    """As if every candidate were promoted, and no call were reused."""
    train, dev, test = (len(splits[name]) for name in ("train", "dev", "test"))
    runs = train + dev + args.max_candidates * (max(train, gate.MOST) + dev) + 2 * test
    places = [agent_run(args.max_turns) if each.is_agent else _QUESTION for each in sites.find(source)]
    items = [
        Item("workflow", args.model, runs, sum(places, Usage()) if places else agent_run(args.max_turns))
    ]
    if args.proposer != "few-shot":
        each = agent_run(1 if args.proposer == "rewrite" else _PROPOSER_TURNS)
        items.append(Item("proposer", args.proposer_model or args.model, args.max_candidates, each))
    return items


def for_compress(args: Namespace, model: str | None, run: Usage) -> list[Item]:
    """No attempt takes more than the run itself did."""
    same = Usage(run.input_tokens, run.output_tokens, cached_tokens=run.cached_tokens, calls=run.calls)
    return [
        Item("advisor", args.advisor or model, args.attempts, _ADVICE),
        Item("agent", model, args.attempts, same),
    ]


def for_train(advisor: str | None, roots: int) -> list[Item]:
    """The policy runs on the user's own machine."""
    return [Item("advisor", advisor, roots, _ADVICE)] if advisor else []


def show(args: Namespace, items: Sequence[Item]) -> None:
    rows = []
    for item in items:
        if not (model := item.model or os.environ.get("SHEPHERD_MODEL")):
            raise InvalidValue(
                "There is no model to estimate for.", hint="Give --model, or set SHEPHERD_MODEL."
            )
        registry.check(model)
        # One call at a time, since a provider may charge more for a long prompt.
        calls = max(item.each.calls, 1)
        call = Usage(
            item.each.input_tokens // calls,
            item.each.output_tokens // calls,
            cached_tokens=item.each.cached_tokens // calls,
        )
        price, count = priced(model, call).cost, item.runs * item.each.calls
        tokens, cost = item.runs * item.each.total_tokens, None if price is None else price * count
        rows.append((item.what, model, item.runs, count, tokens, cost))
    costs = [row[-1] for row in rows if row[-1] is not None]
    total = sum(costs) if len(costs) == len(rows) else None
    if args.json:
        names = ("what", "model", "runs", "calls", "tokens", "cost")
        say_json({"cost": total, "items": [dict(zip(names, row, strict=True)) for row in rows]})
        return
    table = [
        (
            what,
            model,
            f"{runs:,}",
            f"{calls:,}",
            f"{tokens:,}",
            "unknown" if cost is None else f"${cost:,.2f}",
        )
        for what, model, runs, calls, tokens, cost in rows
    ]
    terminal.say_table([("FOR", "MODEL", "RUNS", "CALLS", "TOKENS", "COST"), *table])
    say("A model has no known price." if total is None else f"About ${total:,.2f} in all.")
    say(
        f"This is a guess: an agent is taken to make up to {_AGENT_TURNS} calls. A few tasks run first will tell more."
    )
