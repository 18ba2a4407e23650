"""Internal. The command line: argument parsing and printing, nothing else."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from ..doctor.installation import unused_cuda
from ..errors import InputError
from ..kernels import explain_failure
from . import console
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    resumes = " The same command goes on from here." * (arguments.command == "convert")
    with console.tidy():
        try:
            if arguments.command != "doctor" and (problem := unused_cuda()):
                warnings.warn(problem, stacklevel=1)
            with console.only_json() if getattr(arguments, "json", False) else nullcontext():
                return arguments.run(arguments) or 0
        except BrokenPipeError:  # the reader of the output has left, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (InputError, OSError) as error:
            console.note(f"error: {error}", "red")
            return 1
        except (RuntimeError, MemoryError) as error:
            if (failure := explain_failure(error)) is None:
                raise
            console.note(f"error: {failure}{resumes}", "red")
            return 1
        except KeyboardInterrupt:
            console.note(f"Interrupted.{resumes}")
            return 130
