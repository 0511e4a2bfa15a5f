"""Files, paths and requests as people really save them give the clean result."""

import json
import os
import shutil
import subprocess

import pytest

from harness.refusals import refusal
from harness.server import BIN
from harness.web import CHAT, call

BOM = b"\xef\xbb\xbf"


def as_floats(value):
    if isinstance(value, dict):
        return {key: as_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_floats(item) for item in value]
    return float(value) if type(value) is int else value


ABSENT = ["sliding_window", "quantization_config", "rope_scaling", "top_k", "stop_token_ids"]
FORMS = {
    "bom": lambda value: BOM + json.dumps(value).encode(),
    "crlf": lambda value: (json.dumps(value, indent=2) + "\n").replace("\n", "\r\n").encode(),
    "null": lambda value: json.dumps(dict.fromkeys(ABSENT) | value).encode(),
    "floats": lambda value: json.dumps(as_floats(value)).encode(),
    "unknown": lambda value: json.dumps({"saved_by": {"tool": [1]}, **value}).encode(),
}


def generate(model, *flags, **options):
    command = [BIN / "tandem", "generate", f"--model={model}", "--device=cpu", *flags]
    command += ["--seed=1", "--max-tokens=24", "Hello"]
    return subprocess.check_output(command, timeout=120, **options)


@pytest.fixture(scope="module")
def clean(tiny_model):
    answer = generate(tiny_model)
    assert len(answer) > 8
    return answer


@pytest.mark.parametrize("form", FORMS)
def test_the_json_files_of_a_model(tiny_model, clean, tmp_path, form):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "a part.safetensors")
    index = {"metadata": {"total_size": 1}, "weight_map": {"lm_head.weight": "a part.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 2048}')
    for file in folder.glob("*.json"):
        file.write_bytes(FORMS[form](json.loads(file.read_text())))
    assert generate(folder) == clean


def test_paths_and_a_template_from_windows(tiny_model, clean, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "my models" / "café (1)")
    template = (folder / "chat_template.jinja").read_bytes()
    (tmp_path / "my template").write_bytes(BOM + template.replace(b"\n", b"\r\n") + b"\r\n")
    env = {**os.environ, "HOME": str(tmp_path)}
    assert generate("~/my models/café (1)/", "--chat-template=~/my template", env=env) == clean
    assert generate(".", cwd=folder) == clean


@pytest.mark.parametrize("form", FORMS)
def test_a_request(tiny_server, form):
    body = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 9, "n": 2}
    clean = call(tiny_server, CHAT, {**body, "stop": ["e"]})["choices"]
    assert call(tiny_server, CHAT, FORMS[form]({**body, "stop": "e"}))["choices"] == clean


@pytest.mark.parametrize(
    ("name", "head", "cause"),
    [
        ("pytorch_model.bin", b"PK\3\4", "get the model's safetensors release"),
        ("model.safetensors", b"PK\3\4", "is a PyTorch pickle; get the model's safetensors"),
        ("model.safetensors", b"\x80\2\x8a\n", "is a PyTorch pickle; get the model's safetensors"),
        ("model.safetensors", b"GGUF\3", "is a GGUF file; get the model's safetensors"),
    ],
)
def test_weights_of_another_format(tiny_model, tmp_path, name, head, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(head.ljust(100, b"\1"))
    assert cause in refusal(folder)


def test_a_folder_with_nothing_but_gguf(tmp_path):
    (tmp_path / "model-q4.gguf").write_bytes(b"GGUF")
    command = [BIN / "tandem", "serve", tmp_path, "--port=0", "--http-port=0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and f"path, such as {tmp_path}/model-q4.gguf" in result.stderr


def test_a_linked_template_is_read_but_no_other_file_becomes_one(tiny_model, clean, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    link = folder / "chat_template.jinja"
    link.symlink_to(link.rename(tmp_path / "shared.jinja"))
    assert generate(folder) == clean
    link.unlink()
    link.symlink_to((tmp_path / "shared.jinja").rename(tmp_path / "id_rsa"))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        generate(folder, stderr=subprocess.PIPE)
    assert b"id_rsa, which is no .jinja file" in failure.value.stderr
