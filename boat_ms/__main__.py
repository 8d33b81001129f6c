"""The command line: ``python -m boat_ms demo`` and ``python -m boat_ms doctor``."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from boat_ms.errors import BoatError

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m boat_ms", description="Gradient-based bilevel optimization on MindSpore."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="find the wrong labels among handwritten digits")
    demo.add_argument("--seed", type=int, default=0, help="seeds the split and the wrong labels")
    demo.add_argument(
        "--output",
        type=Path,
        default=Path("distrusted.png"),
        help="where to save the picture (default: %(default)s)",
    )
    doctor = commands.add_parser("doctor", help="check that gradients are right on this machine")
    doctor.add_argument("--device", help="CPU, GPU or Ascend (default: the one MindSpore uses)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            from boat_ms._cli import doctor

            return doctor.run(options.device)
        from boat_ms._cli import demo

        demo.run(options.seed, options.output)
    except (BoatError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
