"""examples/gpt2.cpp against transformers' GPT2LMHeadModel, which trains in fp64."""

import copy
import functools
import json
import os
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from fine_tuning_hub import GPT2
from fine_tuning_support import new_folder, run_named
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from vit import gap_between, roughened

LENGTH, BATCH, STEPS = 19, 6, 3
RATES = {"sgd": 0.1, "adamw": 1e-4}


def example(flags, ranks=1, emulated=False):
    program = Path(os.environ["DDP_PROGRAM"]).with_name("ddp_gpt2" + "_emulated" * emulated)
    launcher = [os.environ["MPIEXEC"], "-n", str(ranks)] if ranks > 1 else []
    machine = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"DDP_EMULATOR_GPUS={ranks}"]
    command = [*launcher, *machine, program, "--device", "cuda" if emulated else "cpu"]
    return subprocess.run(
        [*command, *flags.split()], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


def trained(flags, **how):
    """Returns the run's folder, and its last mean loss."""
    output = new_folder()
    done = example(f"{flags} --output-dir {output}", **how)
    assert done.returncode == 0, done.stderr
    assert "proof" not in done.stderr, done.stderr
    last = (output / "metrics.jsonl").read_text().splitlines()[-1]
    return output, json.loads(last)["train_loss"]


def write_ids(ids):
    file = new_folder() / "tokens.bin"
    np.array(ids, "<u2").tofile(file)
    return file


def configured(**settings):
    file = new_folder() / "config.json"
    file.write_text(json.dumps(settings))
    return f"--config {file}"


def loss_of(net, ids, length):
    samples = torch.tensor(ids).unfold(0, length + 1, length)
    logits = net(samples[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


@functools.cache
def small_twin():
    """Its eps and inner width are not the defaults, so they must come from its config.json."""
    sizes = {"vocab_size": 301, "n_positions": 24, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, n_inner=72, layer_norm_epsilon=1e-3)
    net, folder = roughened(transformers.GPT2LMHeadModel(config)).eval(), new_folder()
    net.save_pretrained(folder)
    ids = np.random.default_rng(0).integers(0, 301, STEPS * BATCH * LENGTH + 5).tolist()
    return net, ids, f"--init {folder} --tokens {write_ids(ids)} --seq-length {LENGTH}"


def three_steps(optimizer, ranks, emulated=False, more="", most=2e-5):
    first, ids, flags = small_twin()
    net = copy.deepcopy(first).double()
    kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.AdamW
    rule = kind(net.parameters(), lr=RATES[optimizer], weight_decay=0)
    losses = []
    for start in range(0, STEPS * BATCH * LENGTH, BATCH * LENGTH):
        rule.zero_grad()
        loss = loss_of(net, ids[start : start + BATCH * LENGTH + 1], LENGTH)
        loss.backward()
        rule.step()
        losses.append(loss.item())

    flags += f" --optimizer {optimizer} --lr {RATES[optimizer]} --max-steps {STEPS} --no-shuffle"
    output, mean = trained(
        f"{flags} --batch_size {BATCH // ranks} {more}", ranks=ranks, emulated=emulated
    )
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(output, output_loading_info=True)
    assert not any(report.values()), report
    own, expected = dict(loaded.named_parameters()), dict(net.named_parameters())
    if optimizer == "adamw":  # k's bias has no gradient, and Adam would magnify its rounding
        for name in (name for name in own if name.endswith("c_attn.bias")):
            own[name], expected[name] = (each[name].view(3, -1)[::2] for each in (own, expected))
    gap = gap_between(own, expected)
    print(f"{optimizer} on {ranks} ranks {more}: the weights differ by {gap:.1e}")
    assert gap < most and abs(mean - np.mean(losses)) < most, (gap, mean, losses)
    assert gap_between(dict(first.named_parameters()), dict(net.named_parameters())) > 10 * most


def steps_on_the_cpu():
    for optimizer, ranks in [("sgd", 1), ("sgd", 3), ("adamw", 3)]:
        three_steps(optimizer, ranks)


def steps_on_the_emulator():
    three_steps("sgd", 1, emulated=True)
    three_steps("adamw", 3, emulated=True)
    three_steps("sgd", 1, emulated=True, more="--precision bf16", most=1e-3)


def resumes_and_refuses():
    _, ids, flags = small_twin()
    flags += " --dropout 0.1 --batch_size 4"
    whole, _ = trained(f"{flags} --max-steps 7")
    parts, _ = trained(f"{flags} --max-steps 2")
    resume = f"--max-steps 7 --resume auto --output-dir {parts}"
    assert example(f"{flags} {resume}").returncode == 0
    assert gap_between(*(load_file(each / "model.safetensors") for each in (whole, parts))) == 0

    weights = load_file(whole / "model.safetensors")
    save_file(weights | {"transformer.wpe.weight": torch.zeros(3, 64)}, whole / "model.safetensors")
    untied = new_folder()
    shutil.copy(whole / "config.json", untied)
    save_file(weights | {"lm_head.weight": torch.zeros(301, 64)}, untied / "model.safetensors")
    np.array(ids, "<u4").tofile("u32.bin")
    np.array(ids, "<i8").tofile("i64.bin")
    np.save("ids.npy", np.array(ids, "<u2"))
    Path("plain.txt").write_text("Text is not a list of ids.\n" * 100)
    tokens = f"--tokens {write_ids(ids)}"
    for wrong, cause in {
        f"{flags.replace('--seq-length 19', '--seq-length 25')}": "takes 24 tokens at most",
        f"--init {parts} --tokens {write_ids([301] * 99)}": "ids below 301",
        f"--init {parts} --tokens {write_ids([1] * 24)}": "a sample takes 25",
        f"--init {parts} --tokens {write_ids([55432, 308] * 99)}": "llm.c's header",
        f"--init {whole} {tokens}": "transformer.wpe.weight has shape",
        f"--init {untied} {tokens}": "lm_head.weight is not tied",
        f"{configured(activation_function='relu')} {tokens}": "activation_function",
        f"{configured(n_head=2.7)} {tokens}": "n_head must be a whole number",
        f"{configured(n_layer=2**32 + 2)} {tokens}": "n_layer must be a number from 1",
        f"{configured(n_embd='64')} {tokens}": "n_embd must be a number",
        f"{configured(layer_norm_epsilon=-1)} {tokens}": "layer_norm_epsilon must be a number",
        f"{configured(max_position_embeddings=7)} {tokens} --seq-length 8": "7 tokens at most",
        **{
            f"--tokens {file} --seq-length 8": "not a bare list of 16-bit ids"
            for file in ["u32.bin", "i64.bin", "ids.npy", "plain.txt"]
        },
        f"{flags} --lr nan": "the learning rate is nan",
        f"{flags} --dropout nan": "--dropout must be",
        f"--init nowhere {tokens}": "nowhere/config.json",
        f"{flags} --optimizer sgd {resume}": "cannot change the --optimizer",
        f"{flags} --dropout 0 {resume}": "cannot change the --dropout",
        f"{flags} --lr 0.5 {resume}": "cannot change the learning rate",
        f"{flags} --no-shuffle {resume}": "cannot change the order of samples",
        f"{flags} --global-batch-size 9 {resume}": "cannot change the global batch from 4 to 9",
        f"{configured(n_embd=24, n_layer=1)} {tokens} --seq-length 19 --dropout 0.1 {resume}": (
            "cannot change the model"
        ),
    }.items():
        done = example(wrong)
        assert done.returncode == 2 and cause in done.stderr, (wrong, done.stderr)
    assert not Path("runs").exists()


def pretrained():
    folder = Path(hf_hub_download(GPT2, "config.json", local_files_only=True)).parent
    Path("distilgpt2").symlink_to(folder)
    text = " ".join(topics["assignment"].split())
    ids = transformers.GPT2Tokenizer.from_pretrained(folder)(text[:1000])["input_ids"][:129]
    net = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    expected = loss_of(net, ids, 64).item()
    flags = "--init distilgpt2 --seq-length 64 --batch_size 2 --max-steps 1 --optimizer sgd"
    _, loss = trained(f"{flags} --tokens {write_ids(ids)}")
    print(f"distilgpt2's first loss is {loss:.6f}, and {expected:.6f} in transformers")
    assert abs(loss - expected) < 2e-5 and loss < 6  # random weights have 10.8


if __name__ == "__main__":
    run_named(globals())
