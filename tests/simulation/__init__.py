"""A seeded fault simulation on real processes, shared by the tests and by benchmarks/fault_simulation.py.

| module | job |
|---|---|
| `generator` | builds a scenario's flow from its seed |
| `servers` | the model server and the effects server, which write the ledger |
| `faults` | the fault kinds. A new one is one decorated function |
| `injection` | plans the faults, and injects each at its ledger event |
| `operator` | acts as the user: starts, resumes, answers and reruns until nothing is unfinished |
| `pause_actions` | what the user does with a paused run: resume, skip, retry or edit it |
| `flow_files` | writes a scenario's files, and edits its flow and its Python code |
| `invariants` | compares the ledger with the public client's records |
| `runner` | runs scenarios concurrently, on reusable deployments |
"""
