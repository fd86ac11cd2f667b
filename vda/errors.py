"""Errors that the user can fix, such as a bad argument or an unreadable file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from vda.redaction import has_credentials, is_url, redact_text, register_urls


class UserError(Exception):
    """An error that the command line shows without a traceback.

    Its message names the file or setting and the cause. URLs in the message are redacted.
    """

    def __init__(self, *arguments: object) -> None:
        redacted_arguments = [
            redact_text(argument) if isinstance(argument, str) else argument
            for argument in arguments
        ]
        super().__init__(*redacted_arguments)


@contextmanager
def convert_to_user_error(
    subject: object, problem: str, *exception_types: type[Exception]
) -> Iterator[None]:
    """Re-raise an exception as a UserError with the message `SUBJECT: PROBLEM: REASON`.

    Args:
        subject: The file, URL or setting that the error concerns.
        problem: What failed, such as "cannot read".
        *exception_types: The types to convert, in addition to OSError.
    """
    handled_types: tuple[type[Exception], ...] = (OSError, *exception_types)
    try:
        yield
    except handled_types as error:
        register_urls(subject)
        _remove_yaml_snippets(error)
        reason = isinstance(error, OSError) and error.strerror
        # A library's error about a URL may quote any fragment of it.
        cause = None if is_url(subject) or has_credentials(error) else error
        raise UserError(f"{subject}: {problem}: {reason or error}") from cause


def refuse_url(value: str | PurePath, expected: str) -> None:
    """Raise a UserError if `value` is a URL. `expected` says what it should be, as in "a file"."""
    if is_url(value):
        register_urls(value)
        raise UserError(f"{value}: expected {expected}, not a URL")


def _remove_yaml_snippets(error: BaseException) -> None:
    """Reduce a YAML error's context to line and column: a snippet can start inside a password."""
    for name in "context_mark", "problem_mark":
        if getattr(mark := getattr(error, name, None), "buffer", None):
            mark.buffer = None  # type: ignore[union-attr]
