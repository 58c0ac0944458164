"""Counterfactual replay optimisation: edits to a workflow are judged by running only what they change."""
