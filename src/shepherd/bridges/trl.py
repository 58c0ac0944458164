"""TRL's `GRPOTrainer` on trees of rollouts, with an advantage for each token. Needs the `trl` extra.

It replaces two of the trainer's private methods, so the extra pins TRL's version.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOTrainer

from shepherd.errors import InvalidValue
from shepherd.meta import treerl
from shepherd.meta.cases import Case
from shepherd.meta.treerl.sampler import refuse_canaries
from shepherd.models.hf import HuggingFace
from shepherd.runtime.executor import Executor
from shepherd.runtime.opening import open as open_scope
from shepherd.runtime.task import Task
from shepherd.trace.layout import PathLike


def _verified_in_the_sandbox(**_: Any) -> list[float]:
    raise AssertionError("the trainer needs a reward function, but rewards come with the rollouts")


class TreeGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """`num_generations` counts a task's rollouts, so it has to be roots * (1 + `branches`).

    `path` is the project to sample in, and `sampling` goes to the `Sampler`. Other arguments are the trainer's.
    """

    def __init__(
        self,
        model: Any,
        agent: Task,
        tasks: Sequence[Case],
        *,
        args: Any,
        branches: int = 4,
        path: PathLike = ".",
        jobs: int = 32,
        sampling: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        refuse_canaries(tasks)
        roots, rest = divmod(args.num_generations, 1 + branches)
        if rest or not roots:
            raise InvalidValue(
                f"num_generations is {args.num_generations}.", hint=f"Make it a multiple of {1 + branches}."
            )
        if args.beta or args.use_vllm:
            raise InvalidValue(
                "Tree-GRPO has no KL term, and samples in this process.",
                hint="Leave beta and use_vllm unset.",
            )
        self._agent = agent.options(temperature=args.temperature)
        self._tasks = tasks
        self._path = path
        self._jobs = jobs
        self._sampling = {"roots": roots, "branches": branches, **(sampling or {})}
        self.last_batch: treerl.Batch | None = None
        dataset = Dataset.from_dict({"prompt": [str(number) for number in range(len(tasks))]})
        super().__init__(
            model, reward_funcs=_verified_in_the_sandbox, args=args, train_dataset=dataset, **others
        )

    async def _sample(self, model: Any, tasks: list[Case]) -> treerl.Batch:
        policy = HuggingFace(model.name_or_path, (model, self.processing_class))
        rank = self.accelerator.process_index
        seed = (self.args.seed * 1_000_000 + self._step) * self.accelerator.num_processes + rank
        try:
            async with open_scope(self._path, branch=f"trl-{rank}", model=policy) as scope:
                sampler = treerl.Sampler(scope, self._agent, executor=Executor(self._jobs), **self._sampling)
                return await sampler.sample(tasks, seed=seed)
        finally:
            await policy.close()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """Each prompt comes `num_generations` times. Rollouts that were left out leave rows that train nothing."""
        model = self.accelerator.unwrap_model(self.model)
        tasks = [self._tasks[int(prompt)] for prompt in dict.fromkeys(each["prompt"] for each in inputs)]
        model.eval()
        try:
            with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop, as a notebook has.
                batch = thread.submit(asyncio.run, self._sample(model, tasks)).result()
            self.last_batch = batch
        finally:
            model.train()
        sequences = batch.sequences(standardize=self.args.scale_rewards not in ("none", False))
        for name, value in (("reward", batch.mean_reward), ("rollout_errors", len(batch.errors))):
            self._metrics["train"][name].append(value)
        rows = max(len(inputs), len(sequences))
        steps = self.args.steps_per_generation  # The trainer splits the rows evenly among these.
        return self._tensors(sequences, math.ceil(rows / steps) * steps)

    def _tensors(self, sequences: list[treerl.Sequence], rows: int) -> dict[str, Any]:
        """The prompt is the first token alone, and `tool_mask` hides all that is not trained on."""
        width, device = max(len(each.tokens) for each in sequences), self.accelerator.device

        def table(lists: list[list[Any]], blank: list[Any], dtype: Any) -> Any:
            padded = [each + [0] * (width - len(each)) for each in (*lists, *[blank] * (rows - len(lists)))]
            return torch.tensor(padded, dtype=dtype, device=device)

        tokens = table([each.tokens for each in sequences], [], torch.long)
        present = table([[1] * len(each.tokens) for each in sequences], [1, 1], torch.long)
        mask = table([each.mask for each in sequences], [], torch.long)[:, 1:]
        tensors = {
            "prompt_ids": tokens[:, :1],
            "prompt_mask": present[:, :1],
            "completion_ids": tokens[:, 1:],
            "completion_mask": present[:, 1:],
            "tool_mask": mask,
            "advantages": table([each.advantages for each in sequences], [], torch.float32)[:, 1:],
            "old_per_token_logps": table([each.logprobs for each in sequences], [], torch.float32)[:, 1:],
        }
        return {**tensors, "num_items_in_batch": self.accelerator.gather(mask.sum()).sum()}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The trainer cuts the padding off a batch's other tensors, but not off its advantages."""
        advantages = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super()._compute_loss(model, {**inputs, "advantages": advantages})
