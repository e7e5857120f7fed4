"""Finding the schedules of a deployment."""

from perdure.triggers.deployments import Deployment
from perdure_flow.definition.schedule_trigger import ScheduleTrigger


def get_schedule_triggers(deployment: Deployment | None) -> dict[str, ScheduleTrigger]:
    """Return the schedules of `deployment` by the text of their keys."""
    if deployment is None:
        return {}
    return {
        str(deployment.get_trigger_key(name)): trigger
        for name, trigger in deployment.compiled_flow.program.flow.triggers.items()
        if isinstance(trigger, ScheduleTrigger)
    }


def remove_inputs(trigger: ScheduleTrigger) -> ScheduleTrigger:
    """Return the part of `trigger` that is stored with its schedule. A run takes its inputs from the deployment."""
    return ScheduleTrigger(**trigger.model_dump(exclude={"inputs"}, exclude_defaults=True))
