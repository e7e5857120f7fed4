"""`Endpoint`: one webhook trigger of a deployed flow."""

from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from perdure.triggers.keys import TriggerKey
from perdure.webhooks.schemes import SCHEMES, Scheme
from perdure_activities.runtime.environment import Environment
from perdure_activities.runtime.public_urls import PUBLIC_URL_VARIABLE, parse_public_url
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.snapshot import ROOT_MODULE_KEY
from perdure_flow.definition.webhook_trigger import WebhookTrigger
from perdure_flow.errors import UsageError
from perdure_store.repositories.deliveries import DeliveryFilter
lazy from perdure.triggers.deployments import DeploymentWatcher
lazy from perdure_activities.runtime.services import Services


@dataclass(frozen=True)
class Endpoint:
    key: TriggerKey
    trigger: WebhookTrigger
    compiled_flow: CompiledFlow

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.trigger.webhook.signature]

    @property
    def path(self) -> str:
        return f"/hooks/{quote(self.key.flow)}/{self.key.name}"

    def find_url(self, services: Services) -> str | None:
        """Return the path under PERDURE_PUBLIC_URL, or None if that is unset or invalid."""
        with suppress(UsageError):
            if public_url := self._get_environment(services).get(PUBLIC_URL_VARIABLE):
                return parse_public_url(public_url) + self.path
        return None

    def read_secrets(self, services: Services) -> tuple[list[str], list[str]]:
        """Return the usable secrets, and an error message for each variable that is unset or unusable."""
        try:
            environment = self._get_environment(services)
        except UsageError as error:
            return [], [str(error)]
        secrets = []
        errors = []
        for secret in self.trigger.webhook.secret:
            value = environment.get(secret.env) or ""
            problem = self.scheme.validate_secret(secret.prefix + value) if value.strip() else "is not set"
            if problem is None:
                secrets.append(secret.prefix + value)
            else:
                errors.append(f"the environment variable {secret.env} {problem}")
        return secrets, errors

    async def notify_failure(self, services: Services, delivery_id: str, reason: str | None) -> None:
        """Send the flow's `failed` notification for a delivery whose run cannot start without a person."""
        message = f"delivery {delivery_id} has started no run: {reason}"
        await services.notifier.notify_trigger_failure(self.compiled_flow, self.key.name, delivery_id, message)

    def _get_environment(self, services: Services) -> Environment:
        program = self.compiled_flow.program
        return services.get_environment(program, program.modules[ROOT_MODULE_KEY])


def list_endpoints(scope: str, compiled_flow: CompiledFlow) -> list[Endpoint]:
    flow = compiled_flow.program.flow
    return [
        Endpoint(TriggerKey(scope, flow.name, name), trigger, compiled_flow)
        for name, trigger in flow.triggers.items()
        if isinstance(trigger, WebhookTrigger)
    ]


async def find_endpoint(deployments: DeploymentWatcher, flow_name: str, trigger_name: str) -> Endpoint | None:
    """Return the webhook trigger of the flow's last valid version, or None if there is none."""
    deployment = await deployments.get(flow_name)
    endpoints = list_endpoints(deployment.scope, deployment.compiled_flow) if deployment else []
    return next((endpoint for endpoint in endpoints if endpoint.key.name == trigger_name), None)


def build_trigger_filter(key: TriggerKey) -> DeliveryFilter:
    return DeliveryFilter(key.scope, [key.flow], key.name)
