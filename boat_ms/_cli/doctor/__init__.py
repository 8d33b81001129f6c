"""``python -m boat_ms doctor``: second derivatives of each layer, stock against ours."""

from boat_ms._cli.doctor.report import run

__all__ = ["run"]
