"""Sandboxed Jinja templates: parsing, analysis, metering and rendering."""
