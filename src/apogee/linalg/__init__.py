"""The determinant and the adjugate, with derivatives of every order that are right at every rank."""

from apogee.linalg._api import adjugate, det

__all__ = ["adjugate", "det"]
