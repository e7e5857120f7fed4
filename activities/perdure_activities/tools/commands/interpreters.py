"""The command-line syntax of programs that execute source code from their arguments or stdin."""

import filecmp
import os
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Interpreter:
    """The command line syntax of one program. Each list of options is separated by spaces."""

    code_options: str = ""
    """Options whose value is the program's source code."""
    hook_options: str = ""
    """Options whose value is code that runs in addition to the program."""
    code_flags: str = ""
    """Flags that make the program operand source code, as `-c` does in a shell."""
    file_options: str = ""
    """Options whose value names the program's file or module."""
    data_options: str = ""
    """Other options that take a value."""
    suffix_options: str = ""
    """Options whose value is optional and attached, as in `-i.bak`."""
    stdin_flags: str = ""
    """Flags that make the interpreter execute stdin even if it has a program."""
    final_options: str = ""
    """Options after which all arguments belong to the program."""
    pair_options: str = ""
    """Options that take a name and a value."""
    plain_flags: str = ""
    """Flags that would otherwise be parsed as a group of options or as an abbreviation."""
    stdin_programs: str = ""
    """Values of `file_options` that execute stdin."""
    program_operand: Literal["file", "code", "separate", "joined", "none"] = "file"
    """The kind of the program operand. With `separate` every operand is code; with `joined` their concatenation is."""
    flagged_operand: Literal["code", "joined"] = "code"
    """The kind of the program operand after one of `code_flags`."""
    leading_operand_count: int = 0
    """Operands before the program operand, such as a host or a database."""
    permutes_options: bool = False
    """Options are also recognized after operands."""
    accepts_options_after_code: bool = False
    """Options are still recognized after the operand of one of `code_flags`."""
    forwards_to_shell: bool = False
    """The arguments after `--` go to a shell, unless an option has named the program."""
    groups_options: bool = True
    """`-ab` means `-a -b`."""
    ignores_case: bool = False
    """Options can be written in any case, and abbreviated."""
    executes_stdin: bool = True
    """Without a program operand, the interpreter reads the program from stdin."""
    runs_commands: bool = False
    """The code is a shell command line."""


SHELL = Interpreter(
    code_flags="-c +c",
    data_options="-o +o -O +O --rcfile --init-file -rcfile -init-file --emulate",
    plain_flags="-login -posix -noprofile -norc -noediting -verbose -restricted",
    stdin_flags="-s",
    runs_commands=True,
)
SED = Interpreter(
    code_options="-e --expression",
    file_options="-f --file",
    data_options="-l --line-length",
    suffix_options="-i",
    program_operand="code",
    permutes_options=True,
    executes_stdin=False,
)
PERL = Interpreter(
    code_options="-e -E", hook_options="-M -m", data_options="-I", suffix_options="-i -x -C -D -F -V", stdin_flags="-d"
)
MAKE = Interpreter(
    hook_options="-E --eval",
    file_options="-f --file --makefile",
    data_options="-C -I -o -W --directory",
    program_operand="none",
    permutes_options=True,
    executes_stdin=False,
)
_POWERSHELL = Interpreter(
    code_flags="-command /c /k",
    flagged_operand="joined",
    code_options="-encodedcommand -ec -commandwithargs -cwa",
    file_options="-file",
    data_options="-executionpolicy -ep -workingdirectory -wd -inputformat -outputformat -windowstyle -settingsfile",
    final_options="-file -commandwithargs -cwa",
    groups_options=False,
    ignores_case=True,
)
_COMMAND_OPTION = Interpreter(
    code_options="-c --command --session-command", program_operand="none", permutes_options=True, runs_commands=True
)
_JOINED_COMMAND = Interpreter(program_operand="joined", executes_stdin=False, runs_commands=True)
_EVAL_OPTION = Interpreter(code_options="-e -E --eval --execute --exec --expr --command")
_DATABASE_CLIENT = Interpreter(program_operand="none", permutes_options=True)
_SU = replace(
    _COMMAND_OPTION,
    file_options="-u --user",
    data_options="-s -g -G -w --shell --group --supp-group --whitelist-environment",
    forwards_to_shell=True,
)
_NPX = Interpreter(
    code_options="-c --call",
    data_options="-p -w --package --workspace --prefix",
    executes_stdin=False,
    runs_commands=True,
)
# From `node --help` in Node 26.
_NODE_DATA_OPTIONS = (
    "-C --allow-fs-read --allow-fs-write --bench-isolation --bench-name-pattern --bench-reporter "
    "--bench-reporter-destination --bench-samples --bench-warmup --build-sea --build-snapshot-config --conditions "
    "--config-file --cpu-prof-dir --cpu-prof-interval --cpu-prof-name --debug-port --diagnostic-dir --disable-proto "
    "--disable-warning --dns-result-order --env-file --env-file-if-exists --experimental-package-map "
    "--experimental-sea-config --experimental-test-isolation --experimental-test-tag-filter --heap-prof-dir "
    "--heap-prof-interval --heap-prof-name --heapsnapshot-near-heap-limit --heapsnapshot-signal --icu-data-dir "
    "--input-type --inspect-port --inspect-publish-uid --localstorage-file --max-http-header-size "
    "--max-old-space-size-percentage --network-family-autoselection-attempt-timeout --openssl-config "
    "--process-timeout --redirect-warnings --report-dir --report-directory --report-filename --report-signal "
    "--secure-heap --secure-heap-min --snapshot-blob --test-concurrency --test-coverage-branches "
    "--test-coverage-exclude --test-coverage-functions --test-coverage-include --test-coverage-lines "
    "--test-global-setup --test-isolation --test-name-pattern --test-random-seed --test-reporter "
    "--test-reporter-destination --test-rerun-failures --test-shard --test-skip-pattern --test-timeout --title "
    "--tls-cipher-list --tls-keylog --trace-event-categories --trace-event-file-pattern --trace-require-module "
    "--unhandled-rejections --use-largepages --v8-pool-size --vfs-load --watch-kill-signal --watch-path"
)

_INTERPRETERS = {
    "(r?ba|da|r?z|r?k|mk|pdk|ok|lk|a|ya|po|hu|c|tc)?sh": SHELL,
    "fish|nu|xonsh|elvish": Interpreter(code_options="-c --command --commands", hook_options="-C --init-command"),
    "i?pythonw?|pypy|py|micropython|jython": Interpreter(
        code_options="-c",
        file_options="-m",
        data_options="-W -X --check-hash-based-pycs",
        stdin_flags="-i",
        stdin_programs="asyncio code pdb",
        final_options="-c -m",
    ),
    "node(js)?|bun|tsx|ts-node|zx|qjs": Interpreter(
        code_options="-e --eval",
        code_flags="-p --print",
        hook_options="-r --require --import --loader --experimental-loader",
        file_options="--run",
        data_options=_NODE_DATA_OPTIONS,
        plain_flags="--inspect --test --watch --cpu-prof --heap-prof",
        stdin_flags="-i --interactive",
        accepts_options_after_code=True,
    ),
    "deno": Interpreter(code_flags="eval", code_options="--eval", data_options="-c --config --ext"),
    "perl": PERL,
    "j?ruby|irb": Interpreter(code_options="-e", data_options="-I -r -C -E", suffix_options="-i -x -F -W -K"),
    "php": Interpreter(
        code_options="-r -B -R -E --run --process-begin --process-code --process-end",
        file_options="-f -F --file --process-file",
        data_options="-c -d -z --define",
        stdin_flags="-a",
    ),
    "lua(jit)?": Interpreter(code_options="-e", data_options="-l", stdin_flags="-i"),
    "pwsh|cmd": _POWERSHELL,
    "powershell": replace(_POWERSHELL, program_operand="joined"),
    "rscript|r|julia|raku|groovy|scala|elixir|racket|osascript|octave|sbcl|swift|ghc|bb": _EVAL_OPTION,
    "tclsh|wish": Interpreter(data_options="-encoding", groups_options=False),
    "expect|guile": Interpreter(code_options="-c"),
    "erl": Interpreter(code_options="-eval", groups_options=False, permutes_options=True),
    "gnuplot|dc": Interpreter(code_options="-e --expression", file_options="-f", permutes_options=True),
    "n?vim?|ex|ed": Interpreter(code_options="-c --cmd +", program_operand="none", permutes_options=True),
    "g?make": MAKE,
    "gdb": Interpreter(
        hook_options="-ex -iex -eiex -eval-command -init-eval-command -early-init-eval-command",
        program_operand="none",
        permutes_options=True,
        groups_options=False,
    ),
    "emacs": Interpreter(
        hook_options="--eval -eval",
        file_options="-f",
        program_operand="none",
        permutes_options=True,
        groups_options=False,
        executes_stdin=False,
    ),
    "timeit": Interpreter(hook_options="-s --setup", data_options="-n -r -u", program_operand="joined"),
    "([gmn]|go|original-)?awk": Interpreter(
        code_options="-e --source",
        file_options="-f -E --file --exec",
        data_options="-F -v -W -i -l --assign --field-separator",
        program_operand="code",
        executes_stdin=False,
    ),
    "g?sed": SED,
    "(go)?jq|jaq": Interpreter(
        file_options="-f --from-file",
        data_options="-L --indent",
        pair_options="--arg --argjson --slurpfile --rawfile",
        plain_flags="--slurp",
        program_operand="code",
        executes_stdin=False,
    ),
    "sqlite|duckdb": Interpreter(
        code_options="-c -s",
        hook_options="-cmd",
        data_options="-init -separator -newline -nullvalue -vfs -mmap -maxsize -nonce",
        pair_options="-lookaside -pagecache",
        program_operand="separate",
        leading_operand_count=1,
        permutes_options=True,
        groups_options=False,
    ),
    "psql": replace(
        _DATABASE_CLIENT,
        code_options="-c --command",
        file_options="-f --file",
        data_options="-d -h -p -U -v -o -L -F -R -P -T --dbname --host --port --username --set --variable",
    ),
    "mysql|mariadb": replace(
        _DATABASE_CLIENT,
        code_options="-e --execute",
        hook_options="--init-command",
        data_options="-h -P -u -D -S",
        suffix_options="-p",
    ),
    "mongo(sh)?|clickhouse(-client|-local)?|sqlcmd": replace(
        _DATABASE_CLIENT, code_options="--eval -q -Q --query", file_options="-f -i --file"
    ),
    "ssh|rsh": replace(
        _JOINED_COMMAND,
        hook_options="-o",
        data_options="-B -b -c -D -E -e -F -I -i -J -L -l -m -O -P -p -Q -R -S -W -w",
        leading_operand_count=1,
        executes_stdin=True,
    ),
    "watch": replace(_JOINED_COMMAND, data_options="-n --interval -q --equexit"),
    "parallel": replace(
        _JOINED_COMMAND, data_options="-j --jobs -n -N -a -I -S --colsep --joblog", executes_stdin=True
    ),
    "sg": replace(_JOINED_COMMAND, leading_operand_count=1, executes_stdin=True),
    "su|runuser": _SU,
    "script": _COMMAND_OPTION,
    "flock": replace(
        _COMMAND_OPTION,
        program_operand="file",
        data_options="-w -E --wait --timeout --conflict-exit-code",
        leading_operand_count=1,
        permutes_options=False,
        executes_stdin=False,
    ),
    "npx": _NPX,
    "npm": replace(_NPX, leading_operand_count=1),
    "uv": Interpreter(leading_operand_count=1, executes_stdin=False),
    "nix-shell": replace(_COMMAND_OPTION, code_options="--run --command"),
    "at|batch": Interpreter(file_options="-f", program_operand="none"),
    "env": Interpreter(
        code_options="-S --split-string",
        data_options="-u -C -a -P --unset --chdir --argv0",
        executes_stdin=False,
        runs_commands=True,
    ),
    "sudo|doas": Interpreter(
        code_flags="-s -i --shell --login",
        flagged_operand="joined",
        data_options="-u -g -C -D -h -p -R -r -T -t -U",
        executes_stdin=False,
        runs_commands=True,
    ),
}
_VERSION_SUFFIX = r"([-_.]?\d[\w.+-]*)?([-.](static|dbg|cli|cgi|preview))?(\.exe)?"
_NAME_PATTERNS = [(re.compile(f"({names}){_VERSION_SUFFIX}"), syntax) for names, syntax in _INTERPRETERS.items()]
_COMMON_INTERPRETERS = ("sh", "bash", "python3", "perl", "node", "awk", "sed")

SCRIPT_FILE_PATTERN = re.compile(r"\.(sh|bash|py|[cm]?[jt]sx?|pl|rb|php|lua|ps1|awk|sed|sql|R|jl|tcl)$")
WRAPPER_PATTERN = re.compile(
    "env|sudo|doas|pkexec|runuser|gosu|su-exec|setpriv|xargs|find|g?timeout|time|nice|ionice|chrt|taskset|prlimit|nohup"
    "|setsid|stdbuf|unbuffer|flock|busybox|toybox|command|exec|chroot|unshare|nsenter|bwrap|firejail|fakeroot|strace"
    r"|systemd-run|sshpass|xvfb-run|tini|dumb-init|uvx?|pipx|poetry|pipenv|pdm|hatch|pixi|conda|(micro)?mamba|npx|npm"
    r"|pnpm|yarn|bundle|mise|asdf|direnv|dotenv|nix|docker|podman|nerdctl|kubectl|oc|lxc|wsl|ld(-[\w.-]+)?\.so[.\d]*"
)
"""Programs that run the command in their arguments."""
PLAIN_WRAPPER_PATTERN = re.compile(
    "env|sudo|doas|xargs|g?timeout|time|nice|ionice|nohup|setsid|stdbuf|uvx?|pipx|poetry|pipenv|pdm|npx|npm|pnpm|yarn"
)
"""Wrappers that have only options, variables, numbers and their own subcommands before the command."""
SUBCOMMAND_NAMES = ("watch", "parallel")
"""Interpreters whose names are far more often a subcommand of another program."""
DATA_PROGRAM_PATTERN = re.compile("echo|printf|[ef]?grep|rg|cat|tee|tr|wc|head|tail|sort|cut|ls|which|test|curl")
"""Programs whose arguments never name a command to run."""


def find_interpreter(program: str, search_path: str, cwd: Path) -> Interpreter | None:
    """Identify `program` by its name, by the target of its symbolic link, or as a copy of a common interpreter."""
    if "/" in program and os.path.isdir(cwd / program):
        return None
    if interpreter := match_interpreter_name(program):
        return interpreter
    directories = os.pathsep.join(str(cwd / directory) for directory in search_path.split(os.pathsep))
    executable = shutil.which(cwd / program if "/" in program else program, path=directories)
    if executable is None:
        return None
    if interpreter := match_interpreter_name(os.path.realpath(executable)):
        return interpreter
    for original in (sys.executable, *map(shutil.which, _COMMON_INTERPRETERS)):
        # A multi-call binary such as BusyBox is a different program under each name.
        if original and match_interpreter_name(os.path.realpath(original)) and _is_copy(executable, original):
            return match_interpreter_name(original)
    return None


def match_interpreter_name(program: str) -> Interpreter | None:
    name = os.path.basename(program)
    if SCRIPT_FILE_PATTERN.search(name):
        return None
    return next((syntax for pattern, syntax in _NAME_PATTERNS if pattern.fullmatch(name.lower())), None)


def _is_copy(path: str, original: str) -> bool:
    try:
        return filecmp.cmp(path, original)
    except OSError:
        return False
