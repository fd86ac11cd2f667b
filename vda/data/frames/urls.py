"""Parsing of stream URLs into a normalized form for FFmpeg and a redacted form for messages."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from vda.errors import UserError
from vda.redaction import redact_url, register_urls

# Group 1 is a supported scheme, and group 2 any other. `Path` collapses "//" to one slash.
_SCHEME_PATTERN = re.compile(r"\s*(?:(rtsps?|https?):/+|([a-z][a-z\d+.-]+)://)", re.IGNORECASE)
# user[:password]@. A password may contain any character, so it extends to the last @.
_USERINFO_PATTERN = re.compile(r"(?!\[)([^/?#:]*)(?::(.*))?@", re.DOTALL)
# An @ after text that could be a host and a path, so the end of the password is undefined.
_AMBIGUOUS_PATTERN = re.compile(
    r"(?:^[^/@]*:\d+|@[\w-]*(?:\.[\w.-]+|:\d+|localhost|\[.*\])[:\d]*)[/?].*@|@.*/.*\?\w+=.*@"
)
# Keys of parameters that select a camera or a stream, and are therefore part of its identity.
_SELECTOR_KEY_PATTERN = re.compile(
    r"(?:ch(?:an(?:nel)?|n)?|cam(?:era)?|stream|subtype|src|source|profile|monitor|device|track"
    r"|input|video|view|feed|file|path)?[_-]?(?:id|no|num(?:ber)?|name|index)?"
)
# Any other parameter is a selector if it has at most three digits, unless its key matches this.
_CREDENTIAL_KEY_PATTERN = re.compile(
    r"pas|pw|psw|pin|token|key|secret|auth|sig|user|login|code|^[pu]$"
)
# Too few bits to identify a secret by brute force, but enough to distinguish a site's cameras.
IDENTITY_BYTES = 2
SCRYPT_COST = 2**14  # the scrypt paper's value for interactive logins


class Url(NamedTuple):
    """A parsed stream URL, whose `repr` contains no credentials."""

    scheme: str  # in lower case
    redacted: str  # redacted, for messages and reports
    unredacted: str  # with percent-encoded credentials, for FFmpeg

    def __repr__(self) -> str:
        return f"Url({self.redacted!r})"

    @property
    def identity(self) -> str:
        """A digest of the host, the path and the parameters that select a camera or a stream.

        Credentials and other parameters are excluded, so a password change does not affect it.
        """
        address = re.sub(r"^[^/?#]*@", "", self.unredacted.partition("://")[2])
        path, _, query = address.partition("?")
        # Some cameras take parameters in the path, as in /user=a_password=b_channel=1.sdp.
        location, *path_parameters = re.split(r"[/&;_](?=[A-Za-z]+=)", path)
        parameters = [item.partition("=") for item in (*path_parameters, *query.split("&"))]
        selectors = sorted(
            (key, value) for key, _, value in parameters if _is_selector(key.lower(), value)
        )
        content = ascii((location, selectors)).encode()
        return hashlib.scrypt(
            content, salt=b"vda camera", n=SCRYPT_COST, r=8, p=1, dklen=IDENTITY_BYTES
        ).hex()


def _is_selector(key: str, value: str) -> bool:
    if key and _SELECTOR_KEY_PATTERN.fullmatch(key):
        return True
    return bool(re.fullmatch(r"\d{1,3}", value)) and not _CREDENTIAL_KEY_PATTERN.search(key)


def parse_url(text: str) -> Url | None:
    """Return the URL in `text`, or None if it is not one, and register it for log redaction.

    Raises:
        UserError: If the scheme is unsupported, or the end of the password is ambiguous.
    """
    register_urls(text)
    if not (scheme_match := _SCHEME_PATTERN.match(text)):
        return None
    if scheme_match[2]:
        raise UserError(f"{scheme_match[2]}://...: vda reads only rtsp, rtsps, http and https URLs")
    scheme, remainder = scheme_match[1].lower(), text[scheme_match.end() :].strip()
    if _AMBIGUOUS_PATTERN.search(remainder):
        raise UserError(
            f"{scheme}://...: cannot tell where the password ends. "
            "Write / in a password as %2F, ? as %3F, and @ after the host as %40."
        )
    userinfo = ""
    if userinfo_match := _USERINFO_PATTERN.match(remainder):
        parts = (quote(unquote_to_bytes(part), safe="") for part in userinfo_match.groups(""))
        userinfo, remainder = ":".join(parts) + "@", remainder[userinfo_match.end() :]
    unredacted = f"{scheme}://{userinfo}{remainder}"
    register_urls(unredacted)
    return Url(scheme, redact_url(unredacted), unredacted)


def is_url_without_scheme(text: str) -> bool:
    """Return whether `text` is `user:password@host`, which must not be printed as a file name."""
    return bool(re.match(r"(\w+//)?[^/\\:]{2,}:.+@", text))
