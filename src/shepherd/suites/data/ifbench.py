"""IFBench, scored by its own checkers, as prompt-level loose accuracy."""

from __future__ import annotations

from typing import Any

from shepherd.extras import needed
from shepherd.runtime.scope import Scope
from shepherd.suites.data.question import DataSuite, Question
from shepherd.suites.example import Score, SuiteError
from shepherd.suites.tables import Record


def _checkers(data: dict[str, Any]) -> list[tuple[str, Any]]:
    how = "Install it with: pip install git+https://github.com/allenai/IFBench"
    kinds, made = needed("ifbench.instructions_registry", how=how).INSTRUCTION_DICT, []
    for kind, given in zip(data["instruction_id_list"], data["kwargs"], strict=True):
        if kind not in kinds:
            raise ValueError(f"there is no constraint {kind}")
        checker = kinds[kind](kind)
        wording = checker.build_description(**{k: v for k, v in dict(given).items() if v is not None})
        if "prompt" in (checker.get_instruction_args() or ()):
            wording = checker.build_description(prompt=data["prompt"])
        made.append((wording or kind, checker))
    return made


def _readings(reply: str) -> list[str]:
    """Loose scoring forgives an opening line, a closing line and asterisks."""
    lines = reply.split("\n")
    cuts = [reply, *("\n".join(part).strip() for part in (lines[1:], lines[:-1], lines[1:-1]))]
    return [text for cut in cuts for text in (cut, cut.replace("*", "")) if text.strip()]


class Prompt(Question):
    async def score(self, result: Any, scratch: Scope) -> Score:
        checkers, readings = _checkers(self.data), _readings(str(result))
        try:
            missed = [wording for wording, each in checkers if not any(map(each.check_following, readings))]
        except LookupError as error:
            if "nltk" not in str(error).lower():
                raise
            raise SuiteError(
                "IFBench's checkers need NLTK's data. Get it with: python -m nltk.downloader punkt_tab stopwords "
                "averaged_perceptron_tagger_eng"
            ) from None
        parts = {"constraints": 1 - len(missed) / max(len(checkers), 1)}
        return Score(float(not missed), parts, "\n".join(f"Not followed: {each}" for each in missed))


class IFBenchSuite(DataSuite):
    name = "ifbench"
    _question = Prompt
    _required = ("prompt", "instruction_id_list", "kwargs")
    _structured = _required[1:]

    def _fields(self, row: Record) -> dict[str, Any]:
        _checkers(row)
        return {}
