"""Comparing a batch with each utterance alone, and blaming the stage that makes them differ."""

from lengthwise.auditing.entry import audit
from lengthwise.auditing.findings import Finding
from lengthwise.auditing.report import Report

__all__ = ["Finding", "Report", "audit"]
