"""The deterministic workflows, which decide what runs next and how failures are handled."""
