"""Encryption of the store and of Temporal's payloads."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure
from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server
from perdure_worker.encryption import Keyring

OLD_KEY = "o" * 32
NEW_KEY = "n" * 32
SECRET = "zanzibar"
FLOW = f"""
    inputs: {{text: {{type: string}}, scan: {{type: file}}}}
    nodes:
      small: {{type: llm, model: lab, history: use, system: {SECRET}, prompt: "{{{{ inputs.text }}}}"}}
      large: {{type: llm, model: lab, prompt: "{{{{ inputs.text * 3000 }}}}", progress: "{{{{ inputs.text }}}}"}}
      ask: {{type: approval, message: "{{{{ small.text }}}}"}}
      quick: {{type: branch, source: "{SECRET} is no JSON", cases: {{a: {{field: a}}}}, on_error: {{output: {{}}}}}}
      last: {{type: shell, after: [ask, large, quick], script: "echo {SECRET} >&2; exit 1"}}
    """


@settings(derandomize=True, max_examples=60)
@given(st.binary(), st.sampled_from([None, OLD_KEY]), st.sampled_from([None, OLD_KEY, NEW_KEY]))
def test_round_trip_preserves_data_that_looks_encrypted(data, outer_key, inner_key):
    data = Keyring(inner_key).encrypt(data)
    assert Keyring(f"{NEW_KEY}, {OLD_KEY}").decrypt(Keyring(outer_key).encrypt(data)) == data


def test_altered_data_and_short_key_are_rejected():
    ciphertext = Keyring(OLD_KEY).encrypt(b"text")
    with pytest.raises(SetupError, match="damaged or altered"):
        Keyring(OLD_KEY).decrypt(ciphertext[:-1] + bytes([ciphertext[-1] ^ 1]))
    with pytest.raises(SetupError, match="at least 32 characters"):
        Keyring("hunter2")


def find_plaintext_databases(directory):
    paths = subprocess.run(["grep", "-rla", SECRET, directory], capture_output=True, text=True).stdout.split()
    return {path.rpartition("/")[2].partition(".")[0] for path in paths}


@pytest.mark.parametrize(("key", "expected_databases"), [(OLD_KEY, set()), ("", {"store", "temporal"})])
def test_encryption_leaves_no_plaintext_on_disk(isolated_home, write_flow, monkeypatch, key, expected_databases):
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", key)
    flow = write_flow(FLOW)
    batch_flow = write_flow(
        "inputs: {t: {type: string}}\nnodes: {a: {type: llm, model: lab, prompt: '{{ inputs.t }}'}}", "batch.yaml"
    )
    with perdure.Client(home=isolated_home) as client:
        inputs = {"text": SECRET, "scan": client.add_file(SECRET.encode(), f"{SECRET}.txt")}
        record = client.approve(client.run(flow, inputs, thread="t").id, comment=SECRET)
        assert SECRET in record.error.message
        assert record.nodes["large"].output["text"] == SECRET * 3000
        assert client.read_file(inputs["scan"]) == SECRET.encode()
        assert client.batch(batch_flow, [{"t": SECRET}]).completed == 1
    temporal_server.stop_server(isolated_home)
    assert find_plaintext_databases(isolated_home) == expected_databases


def test_key_can_be_added_and_rotated_but_not_removed(isolated_home, write_flow, monkeypatch):
    flow = write_flow("""
        nodes:
          first: {type: set, value: "{{ 'x' * 5000 }}"}
          a: {type: approval, message: one, after: [first]}
          b: {type: approval, message: two, after: [a]}
        outputs: {size: "{{ first.value | length }}"}
        """)

    def call_with_key(key, operation):
        monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", key)
        with perdure.Client(home=isolated_home) as client:
            return operation(client)

    assert call_with_key("", lambda client: client.run(flow, id="r")).status == "waiting"
    assert call_with_key(OLD_KEY, lambda client: client.approve("r")).status == "waiting"
    for key, message in (("", "set PERDURE_ENCRYPTION_KEY"), (NEW_KEY, "a key that is not in PERDURE_ENCRYPTION_KEY")):
        with pytest.raises(SetupError, match=message):
            call_with_key(key, lambda client: client.run(flow))
    assert call_with_key(f"{NEW_KEY},{OLD_KEY}", lambda client: client.approve("r")).outputs == {"size": 5000}
    with pytest.raises(SetupError, match="a key that is not in"):
        call_with_key(OLD_KEY, lambda client: client.runs())
