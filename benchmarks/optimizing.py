"""`optimize` beside the `gepa` package, with one real worker, the same number of runs and the same kind of proposer.

    python benchmarks/optimizing.py hf:MODEL

The task: given a sentence that names a city, say its country in ten tokens. The workflow has two stages. No city is in
two splits. Neither proposer uses a model: both pick few-shot examples from runs that passed. Exits 1 if the mean gain
is under 11 points.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from statistics import fmean

import gepa

import shepherd as sp
from shepherd.meta import optimize
from shepherd.meta.optimizer.fewshot import SHOTS
from shepherd.meta.optimizer.metrics import contains
from shepherd.models.hf import HuggingFace

TARGET, TOKENS = 0.11, 10
PLACES = """Paris France, Lyon France, Berlin Germany, Munich Germany, Hamburg Germany, Madrid Spain, Barcelona Spain,
Seville Spain, Rome Italy, Milan Italy, Venice Italy, Naples Italy, Tokyo Japan, Osaka Japan, Kyoto Japan, Cairo Egypt,
Lima Peru, Oslo Norway, Athens Greece, Dublin Ireland, Lisbon Portugal, Porto Portugal, Moscow Russia, Vienna Austria,
Nairobi Kenya, Toronto Canada, Montreal Canada, Vancouver Canada, Sydney Australia, Melbourne Australia, Beijing China,
Shanghai China, Mumbai India, Delhi India, Warsaw Poland, Krakow Poland, Budapest Hungary, Stockholm Sweden,
Helsinki Finland, Copenhagen Denmark, Brussels Belgium, Zurich Switzerland, Geneva Switzerland, Istanbul Turkey,
Bangkok Thailand, Hanoi Vietnam, Jakarta Indonesia, Seoul Korea, Tehran Iran, Baghdad Iraq, Lagos Nigeria, Havana Cuba,
Santiago Chile, Bogota Colombia, Amsterdam Netherlands, Casablanca Morocco"""
NAMES = ["Ann", "Omar", "Mei", "Luis", "Priya", "Tom", "Sara", "Ivan"]
SENTENCES = [
    "{0} flew to {1} on Monday.",
    "The parcel for {0} is waiting in {1}.",
    "After a week in {1}, {0} came home.",
]
PROMPTS = {
    "city": "Extract the city name from the text.\n\n{text}",
    "country": "{text}\nWhich country is that in?",
}
FLOW = "import shepherd as sp\n" + "".join(
    f"\n@sp.task\nasync def {name}(text: str) -> str:\n    return await sp.ask(f{prompt!r})\n"
    for name, prompt in PROMPTS.items()
)
FLOW += "\n@sp.task\nasync def solve(text: str) -> str:\n    return await country(await city(text))\n"


def splits(seed):
    draw = random.Random(seed)
    places = draw.sample([each.split() for each in PLACES.split(",")], 56)

    def rows(some, each):
        return [
            {"text": sentence.format(draw.choice(NAMES), city), "answer": country}
            for city, country in some
            for sentence in draw.sample(SENTENCES, each)
        ]

    return {"train": rows(places[:16], 1), "dev": rows(places[16:32], 1), "test": rows(places[32:], 2)}


async def ours(model, data, seed, given):
    with tempfile.TemporaryDirectory() as project:
        async with sp.open(project, model=model, store=f"{project}/.shepherd") as root:
            report = await optimize(
                root,
                sp.load_task(FLOW, "solve").options(temperature=0, max_output_tokens=TOKENS),
                **data,
                metric="contains",
                proposer="few-shot",
                max_candidates=given.candidates,
                executor=sp.Executor(given.jobs),
                seed=seed,
            )
    search = [run for run in report.runs if run.split != "test"]
    calls, seconds = sum(run.usage.calls for run in search), report.candidates[-1].seconds
    return report.baseline_test.mean, report.test.mean, len(search), calls, seconds


class Adapter:
    """A component is one stage's examples, as JSON. It draws them as `few_shot` does, from all passing runs so far."""

    def __init__(self, model, loop, seed, jobs):
        self.model, self.loop, self.random, self.turns = (
            model,
            loop,
            random.Random(seed),
            asyncio.Semaphore(jobs),
        )
        self.passing, self.calls, self.runs = {}, 0, 0

    async def _solve(self, row, candidate):
        text, trace = row["text"], {}
        async with self.turns:
            for stage, prompt in PROMPTS.items():
                shots = [each for pair in json.loads(candidate[stage]) for each in pair]
                turns = [*shots, prompt.format(text=text)]
                messages = tuple(
                    sp.Message(("user", "assistant")[n % 2], each) for n, each in enumerate(turns)
                )
                reply = await self.model.complete(
                    sp.Request(messages, temperature=0, max_output_tokens=TOKENS)
                )
                trace[stage] = [turns[-1], text := reply.message.content]
                self.calls += 1
        return text, contains(text, row).reward, trace

    async def solve_all(self, rows, candidate):
        return await asyncio.gather(*(self._solve(row, candidate) for row in rows))

    def evaluate(self, batch, candidate, capture_traces=False):
        done = asyncio.run_coroutine_threadsafe(self.solve_all(batch, candidate), self.loop).result()
        outputs, scores, traces = map(list, zip(*done, strict=True))
        self.runs += len(batch)
        return gepa.EvaluationBatch(outputs, scores, traces if capture_traces else None)

    def make_reflective_dataset(self, candidate, batch, components):
        self.passing |= {
            t["city"][0]: t for t, score in zip(batch.trajectories, batch.scores, strict=True) if score
        }
        return {name: [{"Feedback": score} for score in batch.scores] for name in components}

    def propose_new_texts(self, candidate, dataset, components):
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


async def theirs(model, data, seed, runs, given):
    adapter, started = Adapter(model, asyncio.get_running_loop(), seed, given.jobs), time.perf_counter()
    result = await asyncio.to_thread(
        gepa.optimize,
        dict.fromkeys(PROMPTS, "[]"),
        data["train"],
        data["dev"],
        adapter,
        reflection_minibatch_size=6,
        module_selector="all",
        max_metric_calls=runs,
        logger=adapter,
        seed=seed,
    )
    spent = adapter.runs, adapter.calls, time.perf_counter() - started
    return fmean(
        score for _, score, _ in await adapter.solve_all(data["test"], result.best_candidate)
    ), *spent


async def main(given):
    model, rows = HuggingFace(given.model.removeprefix("hf:")), []
    await model.complete(sp.Request((sp.Message("user", "Hello."),), max_output_tokens=2))
    print("| Seed | Baseline | `optimize` | Runs | Calls | Seconds | `gepa` | Runs | Calls | Seconds |")
    print("|---" * 10 + "|")

    def show(label, row):
        cells = (f"{value:.1%}" if n in (0, 1, 5) else f"{value:.0f}" for n, value in enumerate(row))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for seed in given.seeds:
        await model.forget()
        first = await ours(model, data := splits(seed), seed, given)
        await model.forget()
        rows.append((*first, *await theirs(model, data, seed, first[2], given)))
        show(seed, rows[-1])
    show("Mean", mean := [fmean(column) for column in zip(*rows, strict=True)])
    return mean[1] - mean[0] >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="hf:NAME")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--candidates", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=16)
    sys.exit(not asyncio.run(main(parser.parse_args())))
