"""The command line. Commands import the library only when they run, so that --help answers at once."""

import atexit
import gc
import io
import logging
import sys
import warnings

import click

import zipfact
from zipfact.cli import auditing, checking, cold_start, demo, evaluating, fitting, questionnaire, serving
from zipfact.cli.flags import Command
from zipfact.cli.inputs import LOG, ReadingLog

__all__ = ["main"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of a user's work, and not of the alphabet."""
        return list(self.commands)


app = _Commands(help=zipfact.__doc__, context_settings={"help_option_names": ["-h", "--help"]})
for commands in (
    (demo.demo, fitting.describe, fitting.fit),
    (serving.recommend, serving.predict, serving.explain, serving.similar, serving.factors),
    (serving.vectors, serving.strip),
    (cold_start.fold_in, cold_start.add_items, questionnaire.tags, questionnaire.ask),
    (evaluating.evaluate, evaluating.study, fitting.compare, checking.check),
    (auditing.audit, auditing.compare_regressions),
):
    for command in commands:
        app.add_command(Command(command))


def main(arguments: list[str] | None = None) -> None:
    """Results go to standard output. A user's mistake is one line on standard error and exit status 2."""
    if arguments is None:  # the process is ours
        _spare_the_collector()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # any id must survive a pipe, whatever the locale
    LOG.setLevel(logging.INFO)
    LOG.addHandler(reading := ReadingLog())
    with warnings.catch_warnings():
        warnings.simplefilter("always", zipfact.InputWarning)
        warnings.simplefilter("default", zipfact.FitWarning)
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        try:
            app(arguments, prog_name="zipfact")
        except SystemExit:
            reading.flush()
            raise
        except zipfact.InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
        except MemoryError:
            print("Error: Out of memory. Use fewer factors or a smaller table.", file=sys.stderr)
            sys.exit(2)
        finally:
            LOG.removeHandler(reading)
            reading.files.clear()  # or Python would flush it at exit


def _spare_the_collector() -> None:
    """Collections walk all that was imported, again and again and at exit. Sweeps leave no cycles for them to find."""
    gc.set_threshold(20_000, 10, 1000)
    atexit.register(gc.freeze)
