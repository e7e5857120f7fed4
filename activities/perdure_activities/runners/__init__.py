"""The runners of the built-in node types. `runtime.dispatch` describes what a runner module defines."""
