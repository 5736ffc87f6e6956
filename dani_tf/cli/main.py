"""The `dani` program."""

import difflib
import os
import signal
import sys
import threading
from importlib.metadata import version
from pathlib import Path

from absl import flags as absl_flags

from dani_tf.cli import flags
from dani_tf.cli.arguments import Arguments, InputFlags
from dani_tf.cli.commands import COMMANDS
from data_tools.dataset.outcome import Outcome
from data_tools.errors import DaniError, require
from data_tools.runtime.startup import configure_cli_process

_HELP_FLAGS = {"--help", "-h", "-help", "--helpfull", "--helpshort"}
_MAX_REPORTED_FAILURES = 20


def main() -> None:
    configure_cli_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _reraise_interrupt
    status = run_command(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # Every file is closed by now. A normal exit would wait for TensorFlow, which may still be loading.
    os._exit(status)


def _reraise_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Raise an interrupt again if Python discarded it in a destructor, of which TensorFlow has many."""
    if unraisable.exc_type is KeyboardInterrupt:
        # On Windows, os.kill terminates the process without calling the handler that saves a checkpoint.
        threading.Timer(0.1, signal.raise_signal, (signal.SIGTERM,)).start()
    else:
        sys.__unraisablehook__(unraisable)


def run_command(argv: list[str]) -> int:
    """Run one command, and return its exit status: 1 for invalid input or a failed scan, 130 if interrupted."""
    try:
        return _dispatch_command(argv)
    except DaniError as error:
        print(f"dani: {error}", file=sys.stderr)
    except OSError as error:
        print(f"dani: {error}. Fix that and run the same command again: what was finished is kept.", file=sys.stderr)
    except KeyboardInterrupt:
        print("dani: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 1


def _dispatch_command(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"dani {version('dani')}")
        return 0
    argv = [*argv[1:], "--help"] if argv[:1] in ([], ["help"]) else argv
    subcommands = [name for name in COMMANDS if name.startswith(f"{argv[0]} ")]
    word_count = 2 if subcommands else 1
    name = " ".join(argv[:word_count])
    flag_argv = argv[word_count:]
    if _HELP_FLAGS & set(name.split()) or (subcommands and len(argv) == 1):
        print("Simulate how a brain ages from one T1 MRI.\n\nUsage: dani COMMAND [--flag=value ...]\n")
        print(*(f"  {name:20}{COMMANDS[name].summary}" for name in subcommands or COMMANDS), sep="\n")
        print("\n`dani COMMAND --help` shows a command's flags.")
        return 0
    suggestion = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, COMMANDS, 1))
    require(
        name in COMMANDS,
        f"There is no command {name!r}.{suggestion} The commands are {', '.join(subcommands or COMMANDS)}.",
    )
    command = COMMANDS[name]
    flag_values = absl_flags.FlagValues()
    flags.define_flags(flag_values, InputFlags, command.input_flags)
    for settings_class in command.settings_classes:
        flags.define_flags(flag_values, settings_class)
    if _HELP_FLAGS & set(flag_argv):
        usage = " ".join(f"--{flag}={flag.upper()}" for flag in command.required_flags)
        print(f"{command.summary}\n\nUsage: dani {name} {usage} [--flag=value ...]\n")
        print(flags.format_help(flag_values))
        return 0
    try:
        flags.parse_flags(flag_values, flag_argv)
    except DaniError as error:
        raise DaniError(f"{error} See `dani {name} --help`.") from None
    arguments = Arguments(
        **flags.get_flag_values(flag_values, InputFlags, command.input_flags), flag_values=flag_values
    )
    for flag in command.required_flags:
        require(getattr(arguments, flag), f"`dani {name}` needs --{flag}. {flag_values[flag].help}")
    return _report_outcome(command.run_handler(arguments))


def _report_outcome(result: Outcome | Path) -> int:
    """Print the failures and the result's path, and return the exit status."""
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    for failure in outcome.failures[:_MAX_REPORTED_FAILURES]:
        print(f"Failed: {failure.subject}: {failure.reason}", file=sys.stderr)
    if outcome.failures:
        print(f"{len(outcome.failures)} failed, and the rest are done. left_out.csv lists them.", file=sys.stderr)
    if outcome.waiting:
        print(f"This job's share is done. {outcome.waiting} more belong to other jobs, and the last merges them in:")
    elif outcome.path.suffix == ".csv" and (report_path := outcome.path.with_name("report.html")).exists():
        print(f"Open {report_path} first, for the pictures and any notes. The table is:", file=sys.stderr)
    print(outcome.path)
    return int(bool(outcome.failures))
