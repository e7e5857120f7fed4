"""Reusing the finished steps of an earlier run, in a rerun or in the retry of a batch's row.

Before the new run starts, `planning` gives it the earlier results. Those that `selection` proves to be unaffected are
copied into its record. The others are compared by request digest when the run reaches them, in `nodes` and `calls`.
"""
