"""A template value in a `shell` node's command is never executed as code."""

import json
import os
import random
import shlex
import shutil
import sys

import pytest

from perdure_activities.tools.commands.argument_parser import Argument
from perdure_activities.tools.commands.code_injection import reject_code_injection
from perdure_flow.errors import StepError

PAYLOAD = "x'; touch injected; echo '"

# In these command lines, VALUE represents a template value.
INJECTABLE_COMMANDS = """
sh -c 'echo VALUE'
sh -c -- 'echo VALUE'
sh -c - 'echo VALUE'
bash -c -e 'echo VALUE'
bash -euo pipefail -c 'echo VALUE'
bash -co pipefail 'echo VALUE'
bash -oc pipefail 'echo VALUE'
bash +x -O extglob --norc -lc 'echo VALUE'
bash --rcfile rc.sh -c 'echo VALUE'
/usr/local/bin/bash-5.2 -c 'echo VALUE'
ksh93 -c 'echo VALUE'
fish --command='echo VALUE'
python3.15t -X utf8 -W error -Ic 'print("VALUE")'
python '-cprint("VALUE")'
python -m timeit 'print("VALUE")'
node -p '"VALUE"'
node -pe '"VALUE"'
node -p -e '"VALUE"'
nodejs --print '"VALUE"'
node '--eval="VALUE"'
node -r ./setup.js --stack-size 900 -e '"VALUE"'
node --import VALUE script.js
deno eval '"VALUE"'
perl -lane 'print "VALUE"'
perl -e 1 -e 'print "VALUE"'
perl -I lib.d '-Mstrict VALUE' script.pl
ruby -r json -e 'puts "VALUE"'
php8.4 -d x=1 -r 'echo "VALUE";'
lua5.4 -e 'print("VALUE")'
Rscript -e 'print("VALUE")'
pwsh -NoProfile -ExecutionPolicy Bypass -Com Write-Output VALUE
awk -F , -v a=1 'BEGIN { print "VALUE" }'
gawk --posix -- '/VALUE/' file
sed -n s/a/VALUE/p
sed -i.bak file --expr s/a/VALUE/
jq -r --arg a b '.["VALUE"]'
sqlite3 -separator , -json data.db 'select "VALUE"'
sqlite3 data.db --cmd 'select "VALUE"'
psql shop -Atc 'select "VALUE"'
mysql -uroot shop -e 'select "VALUE"'
ssh -p 22 host echo VALUE
ssh -o 'ProxyCommand=nc VALUE' host true
su user -c 'echo VALUE'
flock file.lock -c 'echo VALUE'
env -S 'echo VALUE'
sudo -i echo VALUE
flock --timeout 5 file.lock -c 'echo VALUE'
runuser --group users - user -c 'echo VALUE'
su user -- -c 'echo VALUE'
bash -login -rcfile rc -c 'echo VALUE'
perl -CE -e 'print "VALUE"'
perl -F/VALUE/ -e 1
node --title app.js -e '"VALUE"'
node -p 1 -e '"VALUE"'
jq --slurp '.["VALUE"]'
make -sE X:=VALUE
gdb -batch --iex 'shell echo VALUE'
vim -es '+!echo VALUE' file
npm exec -c 'echo VALUE'
sh -c 'exec "$@"' sh python -c 'print("VALUE")'
docker run --entrypoint sh image -c 'echo VALUE'
"""
SAFE_COMMANDS = """
sh -c 'echo "$1" "$2"' sh VALUE 'a VALUE'
bash -e script.sh -c 'a VALUE'
python script.py VALUE -c 'a VALUE'
python -m tool VALUE
python -c 'import sys; print(sys.argv)' VALUE
node --no-warnings script.js VALUE
node -e 'console.log(process.argv)' -- VALUE
perl -e 'print @ARGV' -- VALUE
awk -v name=VALUE '{ print name }' VALUE
sed -e s/a/b/ -- VALUE
jq -n --arg name VALUE '$name'
psql -v name=VALUE -f query.sql
pwsh -File script.ps1 VALUE
grep -e 'a VALUE' -c 'b VALUE'
git commit -m 'a VALUE'
node --enable-source-maps dist/cli VALUE
node -p -e 'process.argv' file 'a VALUE'
jq --slurp --arg name VALUE '$name'
make deploy MESSAGE=VALUE
python tool.py watch inbox VALUE
"""
WRAPPERS = (
    "",
    "env A=b.txt",
    "sudo -u node",
    "timeout -s KILL 5",
    "busybox",
    "uv run --with rich",
    "find . -name '*.txt' -exec",
    "xargs -n 1",
    "nice -n 5 nohup",
    "docker run --rm python",
    "./unknown-wrapper --verbose",
)


def parse_template(text, value):
    segments = []
    for literal in text.split("VALUE"):
        segments += [(literal, False), (value, True)]
    return Argument([segment for segment in segments[:-1] if segment[0]])


def is_rejected(line, cwd, value=PAYLOAD, stdin=""):
    command = [parse_template(token, value) for token in shlex.split(line)]
    try:
        reject_code_injection(command, parse_template(stdin, value), search_path=os.environ["PATH"], cwd=cwd)
    except StepError as error:
        assert error.type == "invalid_input"
        return True
    return False


@pytest.mark.parametrize("line", INJECTABLE_COMMANDS.strip().splitlines())
def test_value_in_code_rejected_under_any_wrapper(tmp_path, line):
    assert [wrapper for wrapper in WRAPPERS if not is_rejected(f"{wrapper} {line}", tmp_path)] == []
    assert not is_rejected(line, tmp_path, value="word_1")


@pytest.mark.parametrize("line", SAFE_COMMANDS.strip().splitlines())
def test_value_as_data_accepted_under_any_wrapper(tmp_path, line):
    for value in (PAYLOAD, "-c", "sh"):
        assert [wrapper for wrapper in WRAPPERS if is_rejected(f"{wrapper} {line}", tmp_path, value)] == []


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("sh VALUE 'echo a'", "-c"),
        ("bash -e VALUE 'echo a'", "-xc"),
        ("python VALUE", "-cprint(1)"),
        ("timeout 5 node VALUE", "--eval=1"),
        ("perl -e 1 VALUE", "-e;print"),
        ("perl -ne print VALUE", "echo a |"),
        ("sed -n p VALUE", "--expression=1eid"),
        ("sed s/a/VALUE/g", "b/w/tmp"),
        ("sed -n VALUEp", "1eid"),
        ("ssh VALUE true", "-oProxyCommand=id"),
        ("env VALUE true", "-Sid"),
        ("env -S 'sh -c' 'echo VALUE'", "; id"),
        ("timeout 5 watch -n 1 echo VALUE", "; id"),
        ("node -p 1 VALUE", "--eval=1"),
        ("make MESSAGE=VALUE", "$(shell id)"),
        ("make VALUE", "X!=id"),
        ("vim -es VALUE", "+!id"),
    ],
)
def test_value_as_option_or_command_rejected(tmp_path, line, value):
    assert is_rejected(line, tmp_path, value)
    assert not is_rejected(line, tmp_path, "12")


@pytest.mark.parametrize(
    "line",
    [
        "sh",
        "bash -s argument",
        "bash -e /dev/stdin",
        "env python -u -",
        "python -i script.py",
        "uv run -",
        "sudo -s",
        "node",
        "awk -f -",
        "sqlite3 data.db",
        "psql -d shop",
        "pwsh -Command -",
        "ssh host",
        "ssh host 'bash -s'",
        "xargs -I {} sh -c 'echo {}'",
        "xargs -0I% sh -c 'echo %'",
        "xargs -0 sh -c",
        "node --disable_warning X",
        "python -m code",
        "runuser user",
        "sqlite3 -lookaside 64 64 data.db",
        "tclsh -encoding utf-8",
        "make -sf -",
        "timeout -s KILL 5s env A=b uv run --with rich python",
    ],
)
def test_value_in_executed_stdin_rejected(tmp_path, line):
    assert is_rejected(line, tmp_path, stdin="echo VALUE")
    assert is_rejected(line, tmp_path, stdin="VALUE")
    assert not is_rejected(line, tmp_path, stdin="echo literal")


@pytest.mark.parametrize(
    "line",
    [
        "sh -c cat",
        "python script.py",
        "python -m json.tool",
        "awk '{ print }'",
        "sed s/a/b/",
        "grep sh",
        "timeout 5 grep python",
        "pygmentize -l python",
        "uv run tool.py --language python",
        "timeout 60 ./tool batch",
        "runuser -u user -- tee file",
        "sudo -u node tee file",
        "ssh host 'cat > file'",
        "psql -c 'copy t from stdin'",
        "xargs sh -c 'echo \"$@\"' sh",
        "xargs -I {} sh -c 'echo \"$1\"' sh {}",
    ],
)
def test_value_in_stdin_as_data_accepted(tmp_path, line):
    assert not is_rejected(line, tmp_path, stdin="VALUE")


def test_ordinary_commands_accepted(tmp_path):
    (tmp_path / "src/sed").mkdir(parents=True)
    for line in ("cp -r src/sed out/VALUE", "npm run watch -- --title VALUE", "sqlite3 data.db '.mode json' VALUE"):
        assert not is_rejected(line, tmp_path), line


def test_renamed_interpreter_detected(tmp_path):
    (tmp_path / "link").symlink_to(sys.executable)
    shutil.copy(shutil.which("sh"), tmp_path / "copy")
    assert is_rejected("./link -c 'print(\"VALUE\")'", tmp_path)
    assert is_rejected("env ./copy -c 'echo VALUE'", tmp_path)


def test_shell_code_detected_in_any_option_order(tmp_path):
    generator = random.Random(1)
    for _ in range(200):
        options = generator.sample(
            ["-e", "-u", "+x", "-o pipefail", "-O extglob", "-eo nounset"], generator.randrange(5)
        )
        options.insert(generator.randint(0, len(options)), generator.choice(["-c", "-ec", "-ce"]))
        prefix = f"bash {' '.join(options)} {generator.choice(['', '--'])}"
        assert is_rejected(f"{prefix} 'echo VALUE'", tmp_path)
        assert not is_rejected(f"{prefix} 'echo \"$1\"' bash VALUE", tmp_path)


def test_shell_node_rejects_injected_code(client, write_flow, tmp_path):
    injectable_nodes = {
        "separator": {"command": ["sh", "-c", "--", "echo '{{ inputs.text }}'"]},
        "concatenated": {"command": ["sh", "-c", '{{ "echo \'" ~ inputs.text ~ "\'" }}']},
        "variable": {"command": ["sh", "-c", "{{ line }}"], "vars": {"line": "echo '{{ inputs.text }}'"}},
        "piped": {"command": ["sh"], "stdin": "echo '{{ inputs.text }}'"},
    }
    nodes = {name: {"type": "shell", "on_error": {"output": {}}, **node} for name, node in injectable_nodes.items()}
    nodes["safe"] = {"type": "shell", "command": ["sh", "-c", 'echo "$1"', "sh", "{{ inputs.text }}"]}
    outputs = {name: f"{{{{ {name}.error.type }}}}" for name in injectable_nodes} | {"safe": "{{ safe.text }}"}
    flow = write_flow(f"inputs: {{text: {{type: string}}}}\nnodes: {json.dumps(nodes)}\noutputs: {json.dumps(outputs)}")
    record = client.run(flow, {"text": PAYLOAD})
    assert record.outputs == dict.fromkeys(injectable_nodes, "invalid_input") | {"safe": f"{PAYLOAD}\n"}
    assert not (tmp_path / "injected").exists()
