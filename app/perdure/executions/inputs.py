"""Validating a run's inputs, and packing them for the store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure_activities.secrets.secret_inputs import SecretVault
from perdure_flow.contracts.payloads import Packed
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.inputs import InputLimitError, ValidatedInputs
from perdure_flow.definition.secret_inputs import split_secrets, validate_secret_values
from perdure_flow.errors import Fault, FlowError
from perdure_store.repositories.blobs import Packer
from perdure_store.rows import StoredRun
from perdure_store.store import Store


async def validate_inputs(flow: Flow, values: Mapping[str, Any], base_directory: Path | None) -> ValidatedInputs:
    """Validate `values` against the flow's inputs, and raise FlowError with every validation error.

    File paths are read relative to `base_directory`, or rejected if it is None.
    """
    inputs = await ValidatedInputs.validate_async(
        flow.inputs, values, flow_directory=flow.directory, base_directory=base_directory
    )
    inputs.errors += validate_secret_values(flow.inputs, inputs.values)
    if inputs.errors:
        error_class = InputLimitError if inputs.exceeded_limit else FlowError
        raise error_class([Fault(message, ("inputs", *key_path)) for key_path, message in inputs.errors])
    return inputs


def pack_inputs(packer: Packer, vault: SecretVault, flow: Flow, inputs: ValidatedInputs) -> tuple[Packed, bytes | None]:
    """Return the packed inputs, with placeholders for the secret ones, and the encrypted secret values."""
    for content in inputs.files.values():
        packer.add_bytes(content)
    values, secrets = split_secrets(flow.inputs, inputs.values)
    return packer.pack(values), vault.encrypt(secrets)


async def load_inputs(store: Store, vault: SecretVault, run: StoredRun) -> dict[str, Any]:
    """Return a run's inputs, including the values of the secret ones."""
    inputs = await store.blobs.unpack(store.database.decode_json(run.inputs))
    secrets = vault.decrypt(await store.runs.load_secrets(run.id))
    return {**inputs, **secrets}
