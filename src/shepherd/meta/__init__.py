"""Meta-agents, written on the public API alone."""

from shepherd.meta.supervisor.policies import Policy
from shepherd.meta.supervisor.records import Action, Finding, Situation, SupervisionReport
from shepherd.meta.supervisor.start import supervise

__all__ = ["Action", "Finding", "Policy", "Situation", "SupervisionReport", "supervise"]
