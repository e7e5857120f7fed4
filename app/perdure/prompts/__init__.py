"""Prompt versions, templates and optimisation."""
