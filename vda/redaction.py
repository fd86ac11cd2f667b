"""Removing credentials from text, by keeping only the parts of a URL that are safe to show.

Those are the scheme, the host, the port, and path segments that consist of words and numbers.
`UserError`, the `vda` loggers, the command's output streams, configs and pages all redact here.
"""

import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TextIO

MASK = "***"

# A path segment is shown if each alphanumeric run is as short as `m3u8`, or is at most as long
# and as mixed as `h264Preview` and `nphMotionJpeg`. UniFi's tokens have 16 characters.
MAX_ABBREVIATION_LENGTH = 5
MAX_WORD_LENGTH = 15
MAX_WORD_PARTS = 3
MAX_PATH_LENGTH = 4096  # Linux's PATH_MAX
# A shorter secret is masked only in URLs: elsewhere it would match, and reveal, ordinary text.
MIN_SECRET_LENGTH = 8

_SCHEME = (
    # `Path` leaves one slash of two, or a backslash on Windows.
    r"(?:rt[sm]ps?|https?|s?ftps?|tcp|udp|srt|smb|s3)(?::[/\\]+|//)"
    # detectron2:// and file:// name public or local files.
    r"|(?<![a-z\d+.-])(?!detectron2:|file:)[a-z][a-z\d+.-]{1,30}://"
)
_SCHEMELESS = (
    # user:password@host, but not a drive, a time of day or timm's hf-hub:NAME@REVISION.
    r"(?<![\w.%+:-])(?=(?!hf.hub:|timm:|file:|detectron2:|torchvision:|transformers:)"
    r"[a-z_][\w.%+@-]{1,64}:(?!(?<=\d:)\d\d(?:[:.]\d+)*[@_ -])(?!//)"
    r"(?:\S{1,256}|\S(?:[^/\\\n]|\\['\"]){1,256})(?<!\s)@[\w\[])"
    # An IP address or host:port, with a query.
    r"|(?<![^\s'\"])(?=(?:\d+(?:\.\d+){3}(?::\d+)?|[\w.-]+:\d+|[\w.-]+\.(?:local|lan|com|net))"
    r"/[^\s?]*\?\w+=)"
)
_URL_START = re.compile(f"(?P<scheme>{_SCHEME})|{_SCHEMELESS}", re.IGNORECASE)
_NEXT_URL_OR_LINE = re.compile(
    rf"[\r\n]|(?:\s\S{{0,256}}?|(?<=\"),\"(?:\w+\":\")?)(?:{_SCHEME})", re.IGNORECASE
)
# A password may hold any character, so the user information runs to the last @.
_USER_INFO = re.compile(r"(?!\[)[^/\\?#:]*(?::.*)?@(?=[\w\[])", re.DOTALL)
_HOST = re.compile(r"(?:\[[\w:.%]+\]|[\w.-]*)(?::\d{1,5}|:PORT)?(?=[/\\?#\s]|$)")
# What follows the scheme of a URL that is redacted already, and so ends at a space.
_REDACTED = re.compile(
    r"(?:\*{3}@[^\s?#=]*?|[^\s*]*(?:\*{3}[^\s*]+)*\*{3})(?=['\":,;.)\]}]*(?:\s|$))"
)
_WORD_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_GROUPED_TOKEN = re.compile(r"(?:[^\W_]{4}-){3}")  # UUIDs and stream keys

# Redacted URLs, by each spelling in which a message may quote a registered one.
_redactions: dict[str, str] = {}
# The secrets that are masked in any text, and those that are masked in a URL's path.
_text_secrets: set[str] = set()
_path_secrets: set[str] = set()


def redact_text(text: str) -> str:
    """Return `text` with every URL in it reduced to its safe parts. The function is idempotent."""
    for spelling in sorted(_redactions, key=len, reverse=True):
        text = text.replace(spelling, _redactions[spelling])
    parts: list[str] = []
    position = 0
    while start := _URL_START.search(text, position):
        end = max(_find_url_end(text, start), start.start() + 1)
        parts += text[position : start.start()], redact_url(text[start.start() : end])
        position = end
    text = "".join([*parts, text[position:]])
    for secret in sorted(_text_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def redact_values(content: Any) -> Any:
    """Return a copy of `content`, with each string in its dicts, lists and tuples redacted."""
    if isinstance(content, str):
        is_whole_url = is_url(content) and not _is_redacted_message(content)
        return redact_url(content) if is_whole_url else redact_text(content)
    if isinstance(content, Mapping):
        return {redact_values(key): redact_values(value) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(map(redact_values, content))
    return content


def redact_url(url: str) -> str:
    """Return the safe parts of `url`, which is one whole URL, with or without a scheme."""
    if not (start := _URL_START.match(url := url.lstrip())):
        return url
    prefix, remainder = url[: start.end()], url[start.end() :]
    if user_info := _USER_INFO.match(remainder):
        if re.search(r"\?|/.*=", user_info[0]):  # the @ may be inside a query value
            return prefix + MASK
        prefix, remainder = f"{prefix}{MASK}@", remainder[user_info.end() :]
    if not (host := _HOST.match(remainder)):  # such as user:password, truncated before its @
        return prefix + MASK
    path, delimiter, *_ = *re.split(r"([?#=])", remainder[host.end() :], maxsplit=1), ""
    if separator := re.search(r"[^/\\]*[:&]", path):  # the rest may be a password with slashes
        path, delimiter = path[: separator.start()] + MASK, ""
    path = re.sub(r"[^/\\\s]+", lambda segment: _redact_segment(segment[0]), path)
    return prefix + host[0] + path + (delimiter and delimiter + MASK)


def is_url(value: object) -> bool:
    """Return whether the string or path `value` is a URL, and not the name of a local file."""
    text = str(value).lstrip()
    start = _URL_START.match(text)
    return start is not None and bool(
        start["scheme"] or not os.path.exists(text.partition("?")[0])  # noqa: PTH110 (long names)
    )


def register_urls(content: object) -> None:
    """Record the URLs nested in `content`, so that `redact_text` knows where they end.

    Otherwise it infers the end, and a secret that contains `: ` or a line break could leak.
    """
    if isinstance(content, Mapping):
        content = list(content.items())
    if isinstance(content, list | tuple):
        for item in content:
            register_urls(item)
    elif isinstance(content, str | PurePath) and is_url(content):
        url = str(content).strip()
        if (redacted := redact_url(url)) != url:
            spellings = {url, str(PurePath(url))}
            # A dataset's name is truncated at its first ?, which may be inside the password.
            if "@" in url.partition("?")[2] and "?" not in redacted:
                spellings |= {spelling.partition("?")[0] for spelling in spellings}
            for spelling in spellings | {repr(spelling)[1:-1] for spelling in spellings}:
                if spelling not in redacted:
                    _redactions[spelling] = redacted


def register_secret(value: str, in_urls_only: bool = False) -> None:
    """Mask `value` in any text or, if `in_urls_only`, in the paths of URLs."""
    if in_urls_only:
        _path_secrets.update(filter(None, value.split("/")))
    elif len(value) >= MIN_SECRET_LENGTH and MASK not in value:
        _text_secrets.add(value)


def has_credentials(error: BaseException) -> bool:
    """Return whether a traceback would print credentials from `error` or its chained causes."""
    report = "".join(traceback.format_exception(error, limit=0))
    return redact_text(report) != report


def redact_console() -> None:
    """Redact all that this process prints: usage errors, warnings and tracebacks included."""
    for name in "stdout", "stderr":
        if (stream := getattr(sys, name)) and not isinstance(stream, _RedactingStream):
            setattr(sys, name, _RedactingStream(stream))


class _RedactingStream(io.TextIOBase):
    """Redacts each write. It has no `buffer`, with which click would bypass redaction."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_text(text))
        return len(text)

    def flush(self) -> None:
        if not self._stream.closed:
            self._stream.flush()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding


def _redact_segment(segment: str) -> str:
    """Return a path `segment`, or MASK if it may contain a token."""
    has_token = _GROUPED_TOKEN.search(segment) or any(
        len(run) > MAX_WORD_LENGTH
        or (len(run) > MAX_ABBREVIATION_LENGTH and len(_WORD_PART.findall(run)) > MAX_WORD_PARTS)
        for run in re.findall(r"[A-Za-z\d]+", re.sub(r"%[\dA-Fa-f]{2}", " ", segment))
    )
    has_secret = any(
        segment == secret or (len(secret) >= MAX_ABBREVIATION_LENGTH and secret in segment)
        for secret in tuple(_path_secrets)  # a copy, since another thread may register one
    )
    return MASK if has_token or has_secret else segment


def _is_redacted_message(value: object) -> bool:
    """Return whether `value` is `SUBJECT: CAUSE` with nothing to hide in a URL as its subject."""
    if not isinstance(value, str):
        return False
    subject, _, cause = value.partition(": ")
    return bool(cause) and "@" not in cause and redact_url(subject) == subject


def _find_url_end(text: str, start: re.Match[str]) -> int:
    """Return the index in `text` after the URL at `start`. Spaces and quotes do not end one."""
    limit = _NEXT_URL_OR_LINE.search(text, start.end())
    line = text[start.end() : limit.start() if limit else len(text)]
    if redacted := _REDACTED.match(line):
        return start.end() + redacted.end()
    if not start["scheme"]:
        # A match without a scheme may be part of the path of an existing file, and so not a URL.
        preceding_text = text[max(0, start.start() - MAX_PATH_LENGTH) : start.start()]
        prefix = re.search(r"[^\s'\"]*$", preceding_text)
        name = re.match(r"[^\s'\"?]*", line)
        if prefix and name and os.path.exists(prefix[0] + name[0].rstrip(":,.")):  # noqa: PTH110
            return start.start()
    user_info = _USER_INFO.match(line)
    offset = user_info.end() if user_info else 0
    # A message's subject ends at a colon and a space, and a quoted value at its closing quote.
    delimiter = r": "
    if (quote := text[start.start() - 1 : start.start()]) in ("'", '"'):
        delimiter = rf"(?<!\\){quote}(?=[,:.)\]}}]|$| (?!.*{quote}$))"
    end = re.compile(delimiter).search(line, offset)
    return start.end() + len(line[: end.start() if end else None].rstrip(" '\",.:;)"))


def _create_log_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
    record = _create_unredacted_log_record(*arguments, **keywords)
    if (record.name or "").partition(".")[0] == "vda":
        values = record.args if isinstance(record.args, tuple) else [record.args]
        register_urls([value for value in values if not _is_redacted_message(value)])
        message = record.getMessage()
        if (redacted := redact_text(message)) != message:
            record.msg, record.args = redacted, ()
        if record.exc_info and record.exc_info[1] and has_credentials(record.exc_info[1]):
            record.exc_text = redact_text("".join(traceback.format_exception(record.exc_info[1])))
            record.exc_info = None
    return record


# A filter on the `vda` logger would not see the records that its children pass to other handlers.
_create_unredacted_log_record = logging.getLogRecordFactory()
logging.setLogRecordFactory(_create_log_record)
