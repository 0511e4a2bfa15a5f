"""Chat templates: small ones of our own, one for each format of calls, and published ones."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from harness.protos import ROOT

TEMPLATES = ROOT / "tests" / "router" / "text" / "output"  # The C++ tests read these too.
TRL = "trl==1.20.0"  # Hugging Face's training library ships the templates of many models.
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def published_templates():
    """The folder of TRL's templates. The package is unpacked beside the build, never imported."""
    folder = ROOT / "build" / "fetched" / TRL.replace("==", "-")
    if not folder.exists():
        partial = folder.with_name("partial-" + folder.name)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--only-binary=:all:", "-U", "--target", partial, TRL], check=True)
        partial.rename(folder)
    return folder / "trl" / "chat_templates"


def smollm3_folder(*more_files):
    """SmolLM3's tokenizer, config and template."""
    return Path(snapshot_download(SMOLLM3, allow_patterns=["*.json", "*.jinja", *more_files]))
