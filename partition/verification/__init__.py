"""Checks a plan against one device, and against the program that it compiles to."""

from partition.verification.findings import checks
