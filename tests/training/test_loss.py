"""Computing each shared prefix once gives the loss and gradients of computing each sequence alone."""

import random

import pytest
from tiny import make_model

from shepherd.meta.treerl import Sequence

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from shepherd.models.hf import loaded  # noqa: E402
from shepherd.training import loss  # noqa: E402


def random_tree(draw):
    """Each sequence goes on from a part of an earlier one, and trains on some of what it adds."""
    made = []
    for number in range(14):
        stem = draw.choice(made).tokens if made and draw.random() < 0.9 else []
        stem = stem[: draw.randint(len(stem) // 2, len(stem))]
        added = [draw.randrange(4) for _ in range(draw.randint(1, 25))]
        mask = [0] * len(stem) + [int(draw.random() < 0.6 and bool(stem or n)) for n in range(len(added))]
        advantage = draw.choice([0, -1.5, 0.5, 1])
        logprobs, off_policy = [m * draw.uniform(-6, -4) for m in mask], [m * (number == 3) for m in mask]
        made.append(
            Sequence(
                "t", 0, 0, "", 0, stem + added, mask, logprobs, [m * advantage for m in mask], off_policy
            )
        )
    return [*made, made[-1]]


def by_the_formula(model, sequences):
    terms = []
    for each in sequences:
        logprobs = torch.log_softmax(model(torch.tensor([each.tokens])).logits[0] / 0.7, -1)
        for at in (at for at, trains in enumerate(each.mask) if trains):
            new = logprobs[at - 1, each.tokens[at]]
            ratio, advantage = (
                (new - (new.detach() if each.off_policy[at] else each.logprobs[at])).exp(),
                each.advantages[at],
            )
            terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    (total := torch.stack(terms).mean()).backward()
    return total.item()


@pytest.mark.parametrize(
    ("seed", "pack", "lora"), [(0, 512, True), (1, 30, True), (2, 8, False), (3, 1, True)]
)
def test_the_shared_path_is_the_naive_path(tmp_path, monkeypatch, seed, pack, lora):
    monkeypatch.setitem(loss.PACK, "cpu", pack)
    model, read = loaded(str(make_model(tmp_path)), "cpu")[0], []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
    sequences = random_tree(random.Random(seed))

    def measured(compute):
        model.zero_grad()
        read.clear()
        return (
            compute(),
            torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]),
            sum(read),
        )

    expected = measured(lambda: by_the_formula(model, sequences))
    naive, shared = (
        measured(lambda share=share: loss.backward(model, sequences, temperature=0.7, share=share))
        for share in (False, True)
    )
    assert expected[1].norm() > 0.01
    for value, gradients, _ in (naive, shared):
        assert value == pytest.approx(expected[0], rel=1e-4)
        assert (gradients - expected[1]).norm() < 1e-4 * expected[1].norm()
    ends = [
        (each.tokens, max((n for n, a in enumerate(each.advantages) if a), default=0)) for each in sequences
    ]
    assert shared[2] == len({tuple(tokens[: n + 1]) for tokens, end in ends for n in range(end)}) < naive[2]
