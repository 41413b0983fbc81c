"""Checks of derivatives that estimate their own numerical error."""

from apogee.testing._checks import gradcheck, gradgradcheck
from apogee.testing._report import GradcheckError

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]
