"""A hand-written ledger and its records, which the tests of the invariants alter."""

from simulation.evidence import Evidence
from simulation.generator import Scenario, Step
from simulation.ledger import TOKENS_PER_RESPONSE, AppliedFault, CommandLog, Decision, Entry, Ledger


class History(Evidence):
    """A cancelled run that called the model (`draft`), applied an effect (`pay`) and undid it."""

    def __init__(self):
        steps = {"draft": Step("llm"), "pay": Step("http", has_undo=True), "pay~undo": Step("http")}
        scenario = Scenario(1, steps=steps, dependencies={"draft": [], "pay": ["draft"]})
        ledger = Ledger(faults=[AppliedFault("cancel", "", 25, 25)], commands=[CommandLog(["run"], 0, exit_code=1)])
        super().__init__(scenario, ledger, [])
        self.run = self.add_run("seed1", "cancelled", created=0)
        self.call = self.add_entry("call", "draft", arrived=10)
        self.effect = self.add_entry("effect", "pay", arrived=20, quoted_receipts=[self.call.receipt])
        self.undo = self.add_entry("undo", "pay~undo", arrived=30)

    def add_run(self, id, status, *, created, origin=None):
        run = {"id": id, "status": status, "created": created, "origin": origin, "error": None}
        run |= {"usage": {"prompt_tokens": 0}, "steps": {}, "calls": {}, "undos": {}}
        run |= {"requests": [], "request_events": [], "pause_events": [], "uncertain": [], "pending_undos": []}
        run["nodes"] = {name: {"status": "completed", "reused": False} for name in ("draft", "pay")}
        self.runs.append(run)
        return run

    def add_entry(self, kind, operation, *, arrived, recorded=True, **fields):
        """Add a delivered request of the latest run."""
        run = self.runs[-1]
        fields = {"key": f"{run['id']} {operation}", "delivered": True, "closed": arrived + 1} | fields
        entry = Entry(len(self.ledger.entries), kind, run["id"], operation, arrived=arrived, **fields)
        self.ledger.entries.append(entry)
        if recorded:
            output = {"text": f"receipt-{entry.receipt}"}
            run["steps"][operation] = {"status": "completed", "output": output, "error": None}
            run["calls"].setdefault(operation, []).append({"output": output, "errors": []})
            if kind == "call":
                run["usage"]["prompt_tokens"] += TOKENS_PER_RESPONSE
            if kind == "undo":
                run["undos"]["pay"] = run["steps"][operation]
        return entry

    def add_decision(self, kind, *, approved, time, request="request"):
        self.ledger.decisions.append(Decision(self.runs[-1]["id"], request, kind, "pay", approved, time))

    def remove_undo(self):
        self.ledger.entries.remove(self.undo)
        del self.run["steps"]["pay~undo"], self.run["calls"]["pay~undo"], self.run["undos"]["pay"]

    def interrupt_effect(self, *, reported=True):
        """Leave `pay` applied without a result, and let a person decline its undo."""
        self.remove_undo()
        self.run["calls"]["pay"] = []
        self.run["steps"]["pay"] = {"status": "uncertain" if reported else "cancelled", "output": None, "error": None}
        self.run["nodes"]["pay"]["status"] = self.run["steps"]["pay"]["status"]
        self.run["uncertain"] = ["pay"] if reported else []
        self.add_decision("undo", approved=False, time=26, request="undo")

    def add_rerun(self):
        rerun = self.add_run("seed1-rerun1", "completed", created=40, origin="seed1")
        rerun["nodes"]["draft"]["reused"] = True
