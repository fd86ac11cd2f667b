"""Expansion of `${VARIABLE}` in a camera's URL, with credentials encoded and redacted."""

import os
import re
from urllib.parse import quote

from vda.errors import UserError
from vda.redaction import register_secret, register_urls

_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
# The user information (group 1) of a URL whose scheme is literal or a variable.
_USERINFO_PATTERN = re.compile(r"[^/]*://((?:\$\{[^}]*\}|[^/?#:])*(?::.*)?)@", re.DOTALL)


def expand_variables(template: str) -> str:
    """Return `template` with each `${NAME}` or `${NAME:-DEFAULT}` replaced by its value."""
    _check_syntax(template)
    return _VARIABLE_PATTERN.sub(_get_value, template)


def expand_url(template: str) -> str:
    """Return `expand_variables(template)`, with credentials and parameters percent-encoded.

    The values of the variables are registered for redaction.
    """
    _check_syntax(template)
    userinfo = _USERINFO_PATTERN.match(template)
    is_url = "://" in expand_variables(template)

    def substitute(variable: re.Match[str]) -> str:
        value, prefix = _get_value(variable), template[: variable.start()]
        if not is_url:
            return value
        if userinfo and userinfo.start(1) <= variable.start() < userinfo.end(1):
            if variable.span() == userinfo.span(1):  # user:password in one variable
                user, separator, password = value.partition(":")
                return _encode_value(user) + separator + encode_password(password)
            is_password = ":" in prefix[userinfo.start(1) :]
            return encode_password(value) if is_password else _encode_value(value)
        if prefix.endswith("="):
            is_password = bool(re.search(r"(pas|pw|token|key|secret)\w*=$", prefix, re.IGNORECASE))
            return encode_password(value) if is_password else _encode_value(value)
        if "/" in prefix.partition("://")[2] or re.match(r"\$\{[^}]*\}/", prefix):
            register_secret(value.strip(), in_urls_only=True)  # a stream key in the path
        return value.strip()

    url = _VARIABLE_PATTERN.sub(substitute, template)
    register_urls(url)
    return url


def encode_password(password: str) -> str:
    """Return `password` percent-encoded, and register both forms for redaction."""
    register_secret(password)
    register_secret(encoded := _encode_value(password))
    return encoded


def insert_credentials(url: str, user: str, password: str) -> str:
    """Return `url`, which has no user information, with `user` and `password`."""
    scheme, separator, address = url.partition("://")
    if not separator or "@" in address.partition("/")[0]:
        raise UserError("`username` and `password` need a URL that has no credentials")
    url = f"{scheme}://{_encode_value(user)}:{encode_password(password)}@{address}"
    register_urls(url)
    return url


def _encode_value(value: str) -> str:
    return quote(value, safe="", errors="surrogateescape")


def _check_syntax(template: str) -> None:
    if "${" in _VARIABLE_PATTERN.sub("", template):
        raise UserError("has a `${` that does not start a variable such as ${CAMERA_PASSWORD}")


def _get_value(variable: re.Match[str]) -> str:
    name, default = variable.groups()
    if value := os.environ.get(name):
        return value
    if default is None:
        state = "is empty" if name in os.environ else "is not set"
        raise UserError(f"the environment variable {name} {state}")
    return default
