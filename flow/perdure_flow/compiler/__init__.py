"""Validating a flow with its subflows, and compiling it to a plan and a snapshot."""
