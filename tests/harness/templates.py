"""The small chat templates, one for each format of tool calls, that the C++ tests also read."""

from harness.protos import ROOT

TEMPLATES = ROOT / "tests" / "router" / "text" / "output"
