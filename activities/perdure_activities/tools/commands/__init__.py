"""Command execution, and the check that prevents code injection through a template value."""
