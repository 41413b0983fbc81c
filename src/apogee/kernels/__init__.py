"""Private. The functions of `apogee.portable` in Triton, under the same names. Imported on first GPU use.

These modules do without `from __future__ import annotations`, because Triton reads `tl.constexpr` as an object.
"""
