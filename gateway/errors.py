"""Errors that are shown to a person or a client."""

import sys
from collections.abc import Callable


class BadInput(Exception):
    """A file or flag that cannot be used. The message names the place and the cause."""


class Refusal(Exception):
    """The gateway's own answer to a request, which is rendered in the shape of the API called."""

    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after


def run_command(command: Callable[[], object]) -> None:
    try:
        command()
    except BadInput as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
