"""LiveCodeBench, as pass@1. The program runs in the sandbox, which never holds an expected output."""

from __future__ import annotations

import base64
import io
import json
import pickle
import re
import shlex
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

from shepherd.meta.transcripts import shortened
from shepherd.runtime.scope import Scope
from shepherd.suites.data.question import DataSuite, Question
from shepherd.suites.example import Score
from shepherd.suites.tables import Record

SECONDS = 6
_MODULES = ("bisect", "collections", "functools", "heapq", "itertools", "math", "string", "typing")
_PRELUDE = (
    "".join(f"import {name}\nfrom {name} import *\n" for name in _MODULES)
    + "import json, re, sys\nfrom builtins import *\nsys.setrecursionlimit(50000)\n"
)
_DRIVER = f"""{_PRELUDE}
_function, _names = sys.argv[1], {{**globals(), "__name__": "solution" if sys.argv[1] else "__main__"}}
_arguments = [json.loads(line) for line in sys.stdin if line.strip()] if _function else []
exec(compile(open("solution.py").read(), "solution.py", "exec"), _names)
if _function:
    _call = getattr(_names["Solution"](), _function) if "Solution" in _names else _names[_function]
    print("\\n" + json.dumps(_call(*_arguments)))
"""


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"its private tests are a pickle that asks for {module}.{name}")


def _tests(given: Any) -> list[dict[str, str]]:
    """Decode tests. They are JSON, or JSON text that was pickled, compressed with zlib and put in base64."""
    if isinstance(given, str) and not given.lstrip().startswith("["):
        try:
            given = _TextOnly(io.BytesIO(zlib.decompress(base64.b64decode(given)))).load()
        except (zlib.error, pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"its tests cannot be decoded ({error})") from None
    listed = json.loads(given) if isinstance(given, str) else given
    return [{key: str(test[key]) for key in ("input", "output")} for test in listed]


def _same_lines(given: str, wanted: str) -> bool:
    def value(line: str) -> object:
        with suppress(InvalidOperation):
            numbers = [Decimal(word) for word in line.split()]
            if all(number.is_finite() for number in numbers):
                return numbers
        return line.strip()

    ours, theirs = ([value(line) for line in text.strip().split("\n")] for text in (given, wanted))
    return ours == theirs


def _same_value(given: str, wanted: str) -> bool:
    with suppress(ValueError):
        return bool(json.loads(given.strip().rpartition("\n")[2]) == json.loads(wanted))
    return False


@dataclass(frozen=True, kw_only=True)
class Contest(Question):
    function: str
    tests: tuple[Any, ...] = field(repr=False)
    """The tests, still encoded. Decoded, the tests of a whole release would fill the memory."""

    async def score(self, result: Any, scratch: Scope) -> Score:
        blocks = re.findall(r"```[^\n]*\n(.*?)```", str(result), re.DOTALL)
        await scratch.write("/tmp/solution.py", blocks[-1] if blocks else str(result))
        program = shlex.join([sys.executable, "-I", "-c", _DRIVER, self.function])
        tests = [test for group in self.tests for test in _tests(group)]
        for number, test in enumerate(tests, 1):
            await scratch.write("/tmp/input", test["input"])
            done = await scratch.sh(f'cd "$TMPDIR" && {program} < input > output', timeout=SECONDS)
            if done.timed_out or done.exit_code:
                problem = f"took over {SECONDS} s" if done.timed_out else f"failed: {done.stderr[-600:]}"
            else:
                output = (await scratch.read("/tmp/output")).decode(errors="replace")
                if (_same_value if self.function else _same_lines)(output, test["output"]):
                    continue
                problem = f"gave {shortened(output, 200)!r}, not {shortened(test['output'], 200)!r}"
            return Score(
                0, output=f"Test {number} of {len(tests)}, on {shortened(test['input'], 400)!r}, {problem}"
            )
        return Score(1)


class LiveCodeBenchSuite(DataSuite):
    name = "livecodebench"
    _question = Contest
    _required = ("question_content", "public_test_cases")
    _optional = ("private_test_cases", "starter_code", "metadata")
    _structured = ("metadata",)

    def _fields(self, row: Record) -> dict[str, Any]:
        tests = (row["public_test_cases"], row.get("private_test_cases", []))
        if not sum(len(_tests(group)) for group in tests):
            raise ValueError("it has no tests")
        form = "Read the input from standard input, and write the answer to standard output."
        if starter := row.get("starter_code"):
            form = f"Complete this code:\n```python\n{starter}\n```"
        return {
            "instruction": f"{row['question_content']}\n\n{form}",
            "data": {"split": row.get("split")},
            "function": str(dict(row.get("metadata", {})).get("func_name") or ""),
            "tests": tests,
        }
