"""Benchmarks and data sets behind one interface, and evaluating an agent on them."""

from shepherd.meta.intervals import Comparison
from shepherd.suites.cooperbench.suite import CooperSuite
from shepherd.suites.data.hover import HoVerSuite
from shepherd.suites.data.ifbench import IFBenchSuite
from shepherd.suites.data.livecodebench import LiveCodeBenchSuite
from shepherd.suites.data.math import MathSuite
from shepherd.suites.evaluation import evaluate
from shepherd.suites.example import Example, Score, Suite, SuiteError
from shepherd.suites.harbor import HarborSuite
from shepherd.suites.report import Report, Trial
from shepherd.suites.splits import divide
from shepherd.suites.tables import read_rows
from shepherd.suites.terminal import TerminalSuite

__all__ = [
    "Comparison",
    "CooperSuite",
    "Example",
    "HarborSuite",
    "HoVerSuite",
    "IFBenchSuite",
    "LiveCodeBenchSuite",
    "MathSuite",
    "Report",
    "Score",
    "Suite",
    "SuiteError",
    "TerminalSuite",
    "Trial",
    "divide",
    "evaluate",
    "read_rows",
]
