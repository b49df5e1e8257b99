"""How warnings, errors and interruptions reach the terminal."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

# Errors that another path would cure. A TimeoutError says that another command has locked the folder.
_WRONG_PATH = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    TimeoutError,
)
# The library's advice, and how it is worded for the command line.
_WORDING = {
    r"(?<=use )(model|task)='(\w+)'": r"--\1 \2",
    r"the hash of X was '\w+' and is now '\w+'": "the features have changed",
    r"the hash of y was '\w+' and is now '\w+'": "the target has changed",
    r"the hash of (?:the )?(\w+) was '\w+' and is now '\w+'": r"the \1 changed",
    r"Use the same settings, or another file$": "Use the same data and flags to resume, or another --out",
}


class BadInput(click.ClickException):
    exit_code = 2


def note(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for results."""
    click.echo(message, err=True)


def plain_warnings() -> Callable[..., None]:
    """A `warnings.showwarning` that prints each text once, without a file name or source line."""
    seen = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            note(f"Warning: {message}")

    return show


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings as plain lines, and turn expected failures into a message and an exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = plain_warnings()
        try:
            yield
        except KeyboardInterrupt:
            raise click.exceptions.Exit(130) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except (ValueError, TypeError) as error:
            raise BadInput(_as_flags(str(error))) from error
        except _WRONG_PATH as error:
            raise BadInput(_describe(error)) from error
        except OSError as error:
            raise click.ClickException(_describe(error)) from error
        except MemoryError as error:
            raise click.ClickException("out of memory") from error


def _as_flags(message: str) -> str:
    """The library's advice, as it is typed on the command line."""
    for pattern, flags in _WORDING.items():
        message = re.sub(pattern, flags, message)
    return message


def _describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
