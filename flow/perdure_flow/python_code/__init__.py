"""The Python code that a flow calls, as it is when a run starts. Nothing here imports or runs that code."""
