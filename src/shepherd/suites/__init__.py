"""Benchmarks and data sets behind one interface, and evaluating an agent on them."""

from shepherd.suites.cooperbench.suite import CooperSuite
from shepherd.suites.evaluation import evaluate
from shepherd.suites.example import Example, Score, Suite, SuiteError
from shepherd.suites.harbor import HarborSuite
from shepherd.suites.report import Report, Trial

__all__ = [
    "CooperSuite",
    "Example",
    "HarborSuite",
    "Report",
    "Score",
    "Suite",
    "SuiteError",
    "Trial",
    "evaluate",
]
