import contextlib
import json
import operator
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
from huggingface_hub import snapshot_download

from examples import (
    generate_gpt2,
    train_dsa,
    train_experts,
    train_gat,
    train_llama,
    train_nsa,
    train_resnet,
)
from tests.support import machine
from tests.support.compare import assert_same, normal


def train(*arguments):
    command = [sys.executable, machine.ROOT / "examples/train_gpt.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_learns_a_text_and_continues_it(tmp_path):
    text, record = tmp_path / "text", tmp_path / "record.json"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 50)
    process = train(text, "--steps", 150, "--context", 32, "--layers", 1, "--json", record)
    assert process.returncode == 0, process.stderr
    results = json.loads(record.read_text())
    assert results["losses"][-1] < results["losses"][0] / 10
    assert set(results["implementations"].values()) == {"cudnn" if machine.HAS_GPU else "xla"}
    assert "tokens/s" in process.stdout
    assert "jumps over the lazy dog" in process.stdout.partition("sample:")[2]


@pytest.mark.parametrize("block", machine.sampled(["gdn", "kda"], 2))
def test_linear_attention_learns_it_too(block, tmp_path):
    text, record = tmp_path / "text", tmp_path / "record.json"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 50)
    sizes = "--steps", 100, "--context", 32, "--layers", 1, "--batch", 4
    process = train(text, "--block", block, *sizes, "--json", record)
    assert process.returncode == 0, process.stderr
    results = json.loads(record.read_text())
    assert results["losses"][-1] < results["losses"][0] / 10
    name = {"gdn": "gated_delta_net", "kda": "kimi_delta_attention"}[block]
    ran = {results["implementations"][f"{name}_{each}"] for each in ("forward", "backward")}
    assert ran == {"triton" if machine.HAS_GPU else "xla"}


@pytest.mark.parametrize(("text", "words"), [(None, "cannot read"), ("short", "has 5 bytes")])
def test_bad_file(text, words, tmp_path):
    if text:
        (tmp_path / "text").write_text(text)
    process = train(tmp_path / "text")
    assert process.returncode == 2 and words in process.stderr


def test_custom_fusion():
    code = "import runpy; runpy.run_path('examples/custom_fusion.py', run_name='__main__')"
    with contextlib.chdir(machine.ROOT):
        output = machine.run_python(code, "--rows=16").stdout
    assert "work: matmul, add, max, square, div, tanh, mul" in output and "fused: " in output
    assert float(output.split()[-1]) < 2**-6


def test_llama_learns_alike_in_every_style():
    size = train_llama.CPU_SIZE
    shape, batches = (1, 1, 1) if machine.HAS_GPU else (2, 2, 2), train_llama.draw(size, 10)
    first, *others = (
        train_llama.train(s, shape, size, batches) for s in ("jit", "shard_map", "pmap")
    )
    assert first[-1] < first[0] - 0.5
    np.testing.assert_allclose(others, [first] * 2, 2e-3)


def test_experts_learn_alike_on_any_number_of_devices():
    text = b"pack my box with five dozen liquor jugs. " * 20
    counts, dtype = ([1], "bfloat16") if machine.HAS_GPU else ([1, 4], "float32")
    first, *others = (train_experts.train(text, count, 20, 256, dtype) for count in counts)
    assert first[-1] < first[0] / 2
    for losses in others:
        np.testing.assert_allclose(losses, first, 1e-2)


def test_sparse_attention_learns_a_text_and_its_indexer_follows(monkeypatch):
    def last_losses():
        text, dtype = b"pack my box with five dozen liquor jugs. " * 20, "bfloat16"
        jax.clear_caches()
        return train_dsa.train(text, 40, 4, 64, dtype if machine.HAS_GPU else "float32")[-9:].mean(
            0
        )

    (loss, following), divergence = last_losses(), train_dsa.dsa.indexer_loss_forward_jax
    monkeypatch.setattr(
        train_dsa.dsa,
        "indexer_loss_forward_jax",
        lambda *inputs, **options: jax.lax.stop_gradient(divergence(*inputs, **options)),
    )
    assert loss < 0.2 and following < last_losses()[1] / 2


def test_native_sparse_attention_learns_a_text():
    text = b"pack my box with five dozen liquor jugs. " * 20
    assert train_nsa.train(text, 40, 4, 64, "bfloat16" if machine.HAS_GPU else "float32")[-1] < 0.2


def test_gat_tells_the_sides_of_a_club():
    assert train_gat.train(50) >= 0.9


def test_resnet_reads_digits():
    model = train_resnet.ResNet(10, (16, 32), "bfloat16" if machine.HAS_GPU else "float32")
    assert train_resnet.train(model, *train_resnet.read(None, 8), epochs=3) > 0.9


def test_resnet_reads_a_folder(tmp_path):
    for name, colour in (("b/1.png", "blue"), ("a/1.PNG", "red")):
        (tmp_path / name).parent.mkdir()
        PIL.Image.new("RGB", (5, 7), colour).save(tmp_path / name)
    (tmp_path / "a/notes.txt").touch()
    images, labels = train_resnet.read(tmp_path, 4)
    assert images[:, 3, 3].tolist() == [[1, 0, 0], [0, 0, 1]] and labels.tolist() == [0, 1]


PROMPTS = [list(range(3, 17)), [7], list(range(40, 71))]


def generated(folder, dtype, count=4):
    """The logits, `[count, sequences, vocabulary]`, and the sequences that gave the last."""
    model, weights = generate_gpt2.load(folder, dtype)
    logits = np.array([*generate_gpt2.generate(model, weights, PROMPTS, count)])
    return logits, list(map(operator.add, PROMPTS, logits[:-1].argmax(-1).T.tolist()))


def test_gpt2_decodes_from_its_pages_what_it_gives_for_a_whole_prompt(tmp_path):
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 80, "n_positions": 40}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    shapes = {"wte.weight": (80, 16), "wpe.weight": (40, 16)}
    layers = dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (16,))
    layers |= {"h.0.attn.c_attn": (16, 48), "h.0.attn.c_proj": (16, 16)}
    for name, shape in (layers | {"h.0.mlp.c_fc": (16, 64), "h.0.mlp.c_proj": (64, 16)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    arrays = {n: np.array(normal(i, s, "float32")) / 2 for i, (n, s) in enumerate(shapes.items())}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    dtype = "bfloat16" if machine.HAS_GPU else "float32"
    logits, sequences = generated(tmp_path, dtype)
    (whole,) = generate_gpt2.generate(*generate_gpt2.load(tmp_path, dtype), sequences, 1)
    assert_same(logits[-1], whole)


@pytest.mark.parametrize("name", ["random", pytest.param("gpt2", marks=pytest.mark.thorough)])
def test_gpt2_gives_the_logits_of_transformers(name, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    if name == "random":
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=128, initializer_range=0.1)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder := tmp_path)
    else:
        try:
            folder = Path(
                snapshot_download("openai-community/gpt2", allow_patterns=generate_gpt2.FILES)
            )
        except OSError:
            pytest.skip("cannot download the checkpoint")
    logits, sequences = generated(folder, "bfloat16" if machine.HAS_GPU else "float32")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    with torch.no_grad():
        expected = np.stack([model(torch.tensor([s])).logits[0, -4:].numpy() for s in sequences], 1)
    print("largest difference", np.abs(logits - expected).max())
    assert_same(logits, expected, 2**-5 if machine.HAS_GPU else 1e-5)
