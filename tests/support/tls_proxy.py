"""A loopback proxy that terminates mutual TLS in front of a plaintext gRPC server."""

import asyncio
import datetime
import ssl
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import hpack
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_HTTP2_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_HEADERS_FRAME_TYPE = 1


def create_certificate(directory, name):
    """Write a self-signed certificate for the host `name` and its key to `directory`, and return both paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
    certificate = builder.sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    certificate_path = directory / f"{name}.pem"
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_path = directory / f"{name}.key"
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return str(certificate_path), str(key_path)


@contextmanager
def run_tls_proxy(target, server_certificate, trusted_certificate):
    """Yield a proxy for `target` with its `address` and `requests`, which lists the headers of each request."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*server_certificate)
    context.set_alpn_protocols(["h2"])
    context.load_verify_locations(trusted_certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    proxy = SimpleNamespace(requests=[])

    async def forward_requests(reader, writer):
        decoder = hpack.Decoder()
        writer.write(await reader.readexactly(_HTTP2_PREFACE_BYTES))
        while True:
            # A frame header starts with a 3-byte length and a 1-byte type.
            header = await reader.readexactly(_FRAME_HEADER_BYTES)
            payload = await reader.readexactly(int.from_bytes(header[:3]))
            if header[3] == _HEADERS_FRAME_TYPE:
                proxy.requests.append(dict(decoder.decode(payload)))
            writer.write(header + payload)

    async def forward_responses(reader, writer):
        while data := await reader.read(65_536):
            writer.write(data)

    async def handle_connection(reader, writer):
        target_reader, target_writer = await asyncio.open_connection(*target.split(":"))
        with suppress(OSError, EOFError, asyncio.CancelledError):
            await asyncio.gather(forward_requests(reader, target_writer), forward_responses(target_reader, writer))
        writer.close()
        target_writer.close()

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        listener = runner.run(asyncio.start_server(handle_connection, "127.0.0.1", 0, ssl=context))
        proxy.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        stop_event = asyncio.Event()
        thread = threading.Thread(target=runner.run, args=[stop_event.wait()])
        thread.start()
        try:
            yield proxy
        finally:
            runner.get_loop().call_soon_threadsafe(stop_event.set)
            thread.join()
            listener.close()
