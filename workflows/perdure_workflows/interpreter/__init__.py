"""The interpreter of a plan: runs, bodies, nodes, approval requests and undos."""
