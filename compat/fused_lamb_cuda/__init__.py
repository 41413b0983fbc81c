"""Apex's extension behind the contrib FusedLAMB."""

from amp_C import multi_tensor_lamb as lamb
