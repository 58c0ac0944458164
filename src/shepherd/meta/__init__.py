"""Meta-agents, written on the public API alone."""

from shepherd.meta.cases import Score
from shepherd.meta.compressor import CompressionReport, Shortcut, compress
from shepherd.meta.optimizer.evidence import Evidence
from shepherd.meta.optimizer.records import Candidate, Edit, Run
from shepherd.meta.optimizer.report import OptimizationReport
from shepherd.meta.optimizer.start import optimize
from shepherd.meta.supervisor.policies import Policy
from shepherd.meta.supervisor.records import Action, Finding, Situation, SupervisionReport
from shepherd.meta.supervisor.start import supervise

__all__ = [
    "Action",
    "Candidate",
    "CompressionReport",
    "Edit",
    "Evidence",
    "Finding",
    "OptimizationReport",
    "Policy",
    "Run",
    "Score",
    "Shortcut",
    "Situation",
    "SupervisionReport",
    "compress",
    "optimize",
    "supervise",
]
