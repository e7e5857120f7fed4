"""The environment variables of a flow's steps, and the secrets among them."""

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from perdure_activities.runtime.env_files import read_env_file
from perdure_activities.secrets.redaction import Redactor
from perdure_activities.secrets.secret_variables import is_secret, may_be_secret
from perdure_flow.errors import StepError

_DEFAULT_TOOL_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"),
    *("LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "NODE_PATH", "JAVA_HOME", "GOPATH", "GOROOT"),
    *("CARGO_HOME", "RUSTUP_HOME", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)


class Environment:
    """The worker's variables, and then those in the `.env` files of `directories`, in order of precedence.

    The constructor raises UsageError if a file is unreadable. Redaction never raises.
    """

    def __init__(self, *directories: Path, secret_names: Iterable[str] = ()) -> None:
        self._env_files = [read_env_file(directory / ".env") for directory in directories]
        self._file_variables = dict(ChainMap(*self._env_files))
        self._secret_names = set(secret_names)
        self._redactors: dict[bool, Redactor] = {}

    def get(self, name: str) -> str | None:
        """Return the variable's value, or None if it is unset or empty."""
        return os.environ.get(name, self._file_variables.get(name)) or None

    def is_overridden(self, name: str) -> bool:
        """Return whether the process's environment hides another value of the variable in a `.env` file."""
        file_value = self._file_variables.get(name)
        return file_value is not None and os.environ.get(name, file_value) != file_value

    def get_secret(self, name: str) -> str:
        """Return a variable's value, and redact it from now on. Raises StepError if the variable is not set."""
        value = self.get(name)
        if value is None:
            raise StepError("auth", f"the environment variable {name} is not set on the worker")
        if name not in self._secret_names:
            self._secret_names.add(name)
            self._redactors.clear()
        return value

    def get_variables(self) -> dict[str, str]:
        return {**self._file_variables, **os.environ}

    def get_tool_variables(self, allowed_patterns: Collection[str] = ()) -> dict[str, str]:
        """Return the variables for a process that a model controls: a default set, and `allowed_patterns`."""
        return {
            name: value
            for name, value in self.get_variables().items()
            if (name in _DEFAULT_TOOL_VARIABLES and not self._is_secret(name, value))
            or any(fnmatchcase(name, pattern) for pattern in allowed_patterns)
        }

    def redact(self, value: Any) -> Any:
        """Return `value` with each secret, in any string inside it, replaced by its variable's name."""
        return self.get_redactor().redact(value)

    def get_redactor(self, *, for_tools: bool = False) -> Redactor:
        """Return the redactor of the secrets, including values that another source overrides.

        With `for_tools` it also covers each `.env` value that looks generated. That would be too broad for the
        outputs of a node outside a tool call, which later nodes depend on.
        """
        if for_tools not in self._redactors:
            secrets = [self._select_secrets(source) for source in (os.environ, *self._env_files)]
            if for_tools:
                for variables in self._env_files:
                    secrets.append({name: value for name, value in variables.items() if may_be_secret(name, value)})
            self._redactors[for_tools] = Redactor(*secrets)
        return self._redactors[for_tools]

    def _select_secrets(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in variables.items() if self._is_secret(name, value)}

    def _is_secret(self, name: str, value: str) -> bool:
        return name in self._secret_names or is_secret(name, value)
