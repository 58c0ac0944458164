"""`optimize` beside the `gepa` package, with the same real worker, the same proposer model and as many runs.

    python benchmarks/optimizing.py DIR cities hf:MODEL
    python benchmarks/optimizing.py DIR tickets openai:MODEL

cities: given a sentence that names a city, say its country, in two stages. Neither proposer uses a model: both pick
few-shot examples from runs that passed. tickets: send a customer's message to a team, whose names the first prompt
does not give. On both sides the model rewrites that prompt from the feedback. Each seed's result is kept in DIR, and
is not made again. Exits 1 unless our test score is no lower, in at most 0.7x the time.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import gepa
from optimizing_tasks import FAMILIES, Family

import shepherd as sp
from shepherd.meta import optimize
from shepherd.meta.cases import name_for
from shepherd.meta.intervals import compare
from shepherd.meta.optimizer.fewshot import SHOTS
from shepherd.meta.optimizer.metrics import METRICS
from shepherd.models.registry import Models

REFLECTION = {"temperature": 0.3, "max_output_tokens": 1024}


class Reflector:
    """The proposer's model, as both sides get it."""

    def __init__(self, model, seed):
        self.model, self.name, self.seed, self.calls, self.tokens = model, "reflector", seed, 0, 0
        self.cut = 0

    async def complete(self, request):
        reply = await self.model.complete(
            sp.Request(request.messages, seed=self.seed + self.calls, **REFLECTION)
        )
        self.calls, self.tokens = self.calls + 1, self.tokens + reply.usage.output_tokens
        self.cut += reply.stop == "length"
        return reply

    def spent(self):
        return {"calls": self.calls, "tokens": self.tokens, "cut off": self.cut}


async def ours(family: Family, model, data, seed, given):
    reflector = Reflector(model, seed)
    with tempfile.TemporaryDirectory() as project:
        async with sp.open(project, model=model, store=f"{project}/.shepherd") as root:
            report = await optimize(
                root,
                sp.load_task(family.source(), "solve").options(
                    temperature=0, max_output_tokens=family.tokens
                ),
                **data,
                metric=family.metric,
                proposer="rewrite" if family.reflects else "few-shot",
                model=reflector,
                max_candidates=given.candidates or family.candidates,
                executor=sp.Executor(family.jobs),
                seed=seed,
            )
    search = [run for run in report.runs if run.split != "test"]
    scores = {
        number: {
            run.example: run.score for run in report.runs if (run.candidate, run.split) == (number, "test")
        }
        for number in (0, report.best.number)
    }
    return {
        "baseline": fmean(scores[0].values()),
        "scores": scores[report.best.number],
        "runs": len(search),
        "calls": sum(run.usage.calls for run in search),
        "reflections": reflector.spent(),
        "seconds": max(each.seconds for each in report.candidates),
        "best": report.best.source,
        "fates": [f"{each.status} {each.dev} {each.reason}" for each in report.candidates],
    }


class Adapter:
    """A component is one stage's system prompt, or without reflection its examples as JSON."""

    def __init__(self, family: Family, model, seed):
        self.family, self.model, self.loop = family, model, asyncio.get_running_loop()
        self.random, self.turns = random.Random(seed), asyncio.Semaphore(family.jobs)
        self.passing, self.calls, self.runs = {}, 0, 0
        self.propose_new_texts = None if family.reflects else self._pick_examples

    def _messages(self, component, prompt):
        if self.family.reflects:
            return sp.Message("system", component), sp.Message("user", prompt)
        turns = [*(each for pair in json.loads(component) for each in pair), prompt]
        return tuple(sp.Message(("user", "assistant")[n % 2], each) for n, each in enumerate(turns))

    async def _solve(self, row, candidate):
        text, trace = row["text"], {}
        async with self.turns:
            for stage, template in self.family.prompts.items():
                messages = self._messages(candidate[stage], prompt := template.format(text=text))
                request = sp.Request(messages, temperature=0, max_output_tokens=self.family.tokens)
                trace[stage] = [prompt, text := (await self.model.complete(request)).message.content]
                self.calls += 1
        score = METRICS[self.family.metric](text, row)
        return text, score.reward, {**trace, "feedback": score.output}

    async def solve_all(self, rows, candidate):
        return await asyncio.gather(*(self._solve(row, candidate) for row in rows))

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def evaluate(self, batch, candidate, capture_traces=False):
        outputs, scores, traces = map(list, zip(*self.wait(self.solve_all(batch, candidate)), strict=True))
        self.runs += len(batch)
        return gepa.EvaluationBatch(outputs, scores, traces if capture_traces else None)

    def make_reflective_dataset(self, candidate, batch, components):
        first = next(iter(self.family.prompts))
        self.passing |= {
            t[first][0]: t for t, score in zip(batch.trajectories, batch.scores, strict=True) if score
        }
        return {
            name: [
                {"Inputs": t[name][0], "Generated Outputs": t[name][1], "Feedback": t["feedback"]}
                for t in batch.trajectories
            ]
            for name in components
        }

    def _pick_examples(self, candidate, dataset, components):
        """As `few_shot` draws them, from all passing runs so far."""
        if not (passing := list(self.passing.values())):
            return {name: candidate[name] for name in components}
        chosen = self.random.sample(passing, self.random.randint(1, min(SHOTS, len(passing))))
        stages = components if self.random.random() < 0.5 else [self.random.choice(components)]
        keep, texts = self.random.random() < 0.5, {}
        for stage in stages:
            new = [trace[stage] for trace in chosen]
            old = [pair for pair in json.loads(candidate[stage]) if keep and pair not in new]
            texts[stage] = json.dumps([*old, *new][-SHOTS:])
        return texts

    def log(self, message):
        pass


async def theirs(family: Family, model, data, seed, runs):
    adapter, reflector, started = Adapter(family, model, seed), Reflector(model, seed), time.perf_counter()

    def reflect(prompt):
        return adapter.wait(reflector.complete(sp.Request((sp.Message("user", prompt),)))).message.content

    result = await asyncio.to_thread(
        gepa.optimize,
        dict.fromkeys(family.prompts, family.system or "[]"),
        data["train"],
        data["dev"],
        adapter,
        reflection_lm=reflect if family.reflects else None,
        reflection_minibatch_size=6,
        module_selector="all",
        max_metric_calls=runs,
        logger=adapter,
        seed=seed,
    )
    spent = {"runs": adapter.runs, "calls": adapter.calls, "seconds": time.perf_counter() - started}
    tested = await adapter.solve_all(data["test"], result.best_candidate)
    scores = {
        name_for({"text": row["text"]}): score
        for row, (_, score, _) in zip(data["test"], tested, strict=True)
    }
    return {
        **spent,
        "scores": scores,
        "reflections": reflector.spent(),
        "best": result.best_candidate,
    }


async def kept(file: Path, model, work):
    if not file.exists():
        if forget := getattr(model, "forget", None):
            await forget()
        file.write_text(json.dumps(await work(), indent=1))
    return json.loads(file.read_text())


async def main(given):
    family, models, rows, differences = FAMILIES[given.family], Models(), [], []
    model = models.get(given.model)
    await model.complete(sp.Request((sp.Message("user", "Hello."),), max_output_tokens=2))
    given.directory.mkdir(parents=True, exist_ok=True)
    print("| Seed | Baseline | `optimize` | Runs | Calls | Seconds | `gepa` | Runs | Calls | Seconds |")
    print("|---" * 10 + "|")

    def show(label, row):
        cells = (f"{value:.1%}" if n in (0, 1, 5) else f"{value:.0f}" for n, value in enumerate(row))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for seed in given.seeds:
        data, stem = family.splits(seed), f"{given.directory}/{given.family}-{seed}"
        one = await kept(
            Path(f"{stem}-optimize.json"), model, partial(ours, family, model, data, seed, given)
        )
        two = await kept(
            Path(f"{stem}-gepa.json"), model, partial(theirs, family, model, data, seed, one["runs"])
        )
        sides = (
            [fmean(each["scores"].values()), each["runs"], each["calls"], each["seconds"]]
            for each in (one, two)
        )
        rows.append([one["baseline"], *next(sides), *next(sides)])
        differences.append([score - two["scores"][name] for name, score in one["scores"].items()])
        show(seed, rows[-1])
    show("Mean", mean := [fmean(column) for column in zip(*rows, strict=True)])
    await models.close()
    print(
        f"\n`optimize` less `gepa`, by example: {compare([[each] for seed in differences for each in seed])}"
    )
    print(f"With each seed as one cluster: {compare(differences)}\nTime: {mean[4] / mean[8]:.2f}x")
    return mean[1] >= mean[5] and mean[4] <= 0.7 * mean[8]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("model", help="as in hf:NAME, or openai:NAME with OPENAI_BASE_URL set")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[3, 4, 5], help="from 10 up, they are for tuning"
    )
    parser.add_argument("--candidates", type=int)
    sys.exit(not asyncio.run(main(parser.parse_args())))
