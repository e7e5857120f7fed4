"""Conversion of values to Temporal payloads: readable JSON or encrypted, and a store reference when they are large."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    DefaultPayloadConverter,
    PayloadCodec,
    PayloadConverter,
)

from perdure_flow.contracts.payloads import MAX_INLINE_PAYLOAD_BYTES
from perdure_store.repositories.blobs import BlobRepository

_JSON_ENCODING = b"json/plain"
_ENCRYPTED_ENCODING = b"binary/encrypted"
_BLOB_DIGEST_KEY = "perdure-stored"

_default_converter = DefaultPayloadConverter()


class JsonPayloadConverter(PayloadConverter):
    """Serializes directly with pydantic, because the SDK's converters cost more than the rest of a local step."""

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        return [_serialize_value(value) for value in values]

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        padded_hints = chain(type_hints or (), repeat(None))
        return [_deserialize_payload(payload, hint) for payload, hint in zip(payloads, padded_hints, strict=False)]


def _serialize_value(value: Any) -> Payload:
    if isinstance(value, BaseModel):
        data = value.model_dump_json(exclude_defaults=True).encode()
    elif isinstance(value, dict | list | str):
        data = to_json(value)
    else:
        return _default_converter.to_payload(value)
    return Payload(metadata={"encoding": _JSON_ENCODING}, data=data)


def _deserialize_payload(payload: Payload, type_hint: Any) -> Any:
    if payload.metadata["encoding"] == _JSON_ENCODING:
        if not isinstance(type_hint, type):
            return from_json(payload.data)
        if issubclass(type_hint, BaseModel):
            return type_hint.model_validate_json(payload.data)
    return _default_converter.from_payloads([payload], [type_hint] if type_hint else None)[0]


class StorePayloadCodec(PayloadCodec):
    """Moves payloads over `MAX_INLINE_PAYLOAD_BYTES` to the store, and encrypts all payloads if `encrypts` is true.

    This is the last protection against Temporal's size limits, for plans, continue-as-new state and steps that read
    many values.
    """

    def __init__(self, blobs: BlobRepository, *, encrypts: bool = False) -> None:
        self._blobs = blobs
        self._encrypts = encrypts

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        encoded_payloads = []
        for payload in payloads:
            if len(payload.data) > MAX_INLINE_PAYLOAD_BYTES:
                payload = await self._save_payload(payload)
            encoded_payloads.append(self._encrypt_payload(payload) if self._encrypts else payload)
        return encoded_payloads

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        decoded_payloads = []
        for payload in payloads:
            if payload.metadata.get("encoding") == _ENCRYPTED_ENCODING:
                payload = self._decrypt_payload(payload)
            if _BLOB_DIGEST_KEY in payload.metadata:
                payload = await self._load_payload(payload)
            decoded_payloads.append(payload)
        return decoded_payloads

    def _encrypt_payload(self, payload: Payload) -> Payload:
        data = self._blobs.database.encrypt(payload.SerializeToString())
        return Payload(metadata={"encoding": _ENCRYPTED_ENCODING}, data=data)

    def _decrypt_payload(self, payload: Payload) -> Payload:
        return Payload.FromString(self._blobs.database.decrypt(payload.data))

    async def _save_payload(self, payload: Payload) -> Payload:
        """Commit `payload` to the store and return a reference to it."""
        packer = self._blobs.create_packer()
        digest = packer.add_bytes(payload.SerializeToString(deterministic=True), "payload")
        await packer.commit()
        summary = to_json({"stored": digest, "bytes": len(payload.data)})
        return Payload(metadata={"encoding": _JSON_ENCODING, _BLOB_DIGEST_KEY: digest.encode()}, data=summary)

    async def _load_payload(self, reference: Payload) -> Payload:
        return Payload.FromString(await self._blobs.read_bytes(reference.metadata[_BLOB_DIGEST_KEY].decode()))


def create_data_converter(blobs: BlobRepository, *, encrypts: bool = False) -> DataConverter:
    """Return Perdure's data converter. With `encrypts`, the store's key also encrypts payloads and failure messages."""
    return DataConverter(
        payload_converter_class=JsonPayloadConverter,
        payload_codec=StorePayloadCodec(blobs, encrypts=encrypts),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes if encrypts else DefaultFailureConverter,
    )
