"""Temporal's workflow sandbox. Workers omit it for speed, so tests use it to detect nondeterministic calls."""

from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions


def create_sandboxed_runner():
    # `perdure_workflows` is not passed through: the sandbox checks only the modules that it imports itself.
    return SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("perdure_flow"))
