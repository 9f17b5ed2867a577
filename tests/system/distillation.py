"""Distillation and the binary student against PyTorch, which trains and scores in fp64."""

import copy
import functools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from fine_tuning_support import new_folder, ours, run_named
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy
from vit import gap_between, roughened

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import binary_twin
import torch_models
import torch_vit

CLASSES, SAMPLES, SIDE, WIDTH, HEADS = 10, 7, 48, 16, 2
# One step, in which every rank accumulates. At this rate a weight moves by its gradient.
INPUT = f"--image-size {SIDE} --mean 0.5 --std 0.5"  # which a bare file does not state
STEP = f"--epochs 1 --no-shuffle --global-batch-size {SAMPLES} --batch_size 2 --lr 1"
# Some twenty times what fp32 rounds an activation by.
CLEARANCE = 2e-5


def student_flags(depth):
    sizes = f"--num-layers {depth} --hidden-size {WIDTH} --num-attention-heads {HEADS}"
    return f"--model vit {sizes} --model-type extra-res {INPUT}"


@functools.cache
def noise():
    """Returns the folder, what a model gets of it, and the labels. Both splits are the same."""
    pixels = np.random.default_rng(0).integers(0, 256, (SAMPLES, SIDE, SIDE, 3), np.uint8)
    labels, data = CLASSES - 1 - np.arange(SAMPLES), new_folder()
    np.savez(data / "noise.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    return data, torch.tensor(pixels).permute(0, 3, 1, 2).double() / 127.5 - 1, torch.tensor(labels)


def saved(weights):
    file = new_folder() / "best.pth"
    torch.save({"model": weights, "epoch": 3}, file)
    return file


def clearance(student, pixels):
    """The least distance of any value from where it, or its gradient, would jump."""
    distances = []

    def watched(owner, name, distance):
        function = getattr(owner, name)

        def call(*arguments):
            distances.append(distance(*arguments).abs().min().item())
            return function(*arguments)

        return mock.patch.object(owner, name, call)

    def of_weight(w):
        centred = w - w.mean(1, keepdim=True)
        return torch.stack([centred, centred.abs() - 1])

    def of_probability(p, clip):
        return torch.stack([p / clip - 0.5, p / clip - 1])

    with (
        watched(binary_twin.Sign, "apply", lambda x: x),
        watched(binary_twin.BinaryWeight, "apply", of_weight),
        watched(binary_twin.BinaryProbability, "apply", of_probability),
        watched(nn.functional, "prelu", lambda x, slope: x),
        torch.no_grad(),
    ):
        copy.deepcopy(student).double()(pixels)
    return min(distances)


def clear_student(depth):
    """The first one in which rounding can flip nothing. Its values take each quantiser's cases."""
    for seed in range(200):
        torch.manual_seed(seed)
        student = binary_twin.Student(3, SIDE, depth, WIDTH, HEADS)
        for name, tensor in student.state_dict().items():
            if name.endswith("att_prob_clip"):
                tensor.uniform_(0.1, 0.2)
            elif "projection" not in name:
                tensor += 0.15 * torch.randn_like(tensor)
            if "encoder" in name and tensor.ndim == 2:
                tensor[::3, 1], tensor[1::3, 2] = 1.5, -1.5
        if clearance(student, noise()[1]) > CLEARANCE:
            return student
    raise AssertionError("no student is clear of the thresholds")


def answers_of(teacher, pixels):
    with torch.no_grad():
        return copy.deepcopy(teacher).double().eval()(pixels)


class Step:
    """One step of SGD in PyTorch, and the flags of the same step."""

    def __init__(self, what, student, flags, loss_of=None):
        self.what, self.student = what, student
        self.start = copy.deepcopy(student.state_dict())
        self.flags = f"{flags} {STEP} --data_dir {noise()[0]} --init {saved(self.start)}"
        if loss_of is not None:
            self.take(loss_of)

    def take(self, loss_of):
        net = copy.deepcopy(self.student).double()
        loss = loss_of(net)
        loss.backward()
        self.loss = loss.item()
        self.end = {name: (w - w.grad).detach() for name, w in net.named_parameters()}

    def run(self, more, **how):
        """Returns the folder of our run, its weights and its loss."""
        out = new_folder()
        ours(f"{self.flags} {more} --output-dir {out}", **how)
        loss = json.loads((out / "metrics.jsonl").read_text())["train_loss"]
        return out, load_file(out / "model.safetensors"), loss

    def expect(self, more="--device cpu", **how):
        _, own, loss = self.run(more, **how)
        copy.deepcopy(self.student).load_state_dict(own, strict=True)
        gap = gap_between(own, self.end)
        print(f"{self.what} {more} {how}: weights differ by {gap:.1e}")
        assert gap <= 1e-4 and abs(loss - self.loss) <= 1e-5, (loss, self.loss)
        # Some gradients are hardly larger than that bound.
        for name, end in self.end.items():
            assert (own[name] - end).norm() < (self.start[name] - end).norm() / 100, name


@functools.cache
def one_block():
    _, pixels, labels = noise()
    student, flags = clear_student(1), student_flags(1)
    return Step("one block", student, flags, lambda net: cross_entropy(net(pixels), labels))


def taught(what, student, flags, logits):
    pixels = noise()[1]
    return Step(what, student, flags, lambda net: cross_entropy(net(pixels), logits.softmax(1)))


@functools.cache
def student_of_a_vit():
    """A teacher with only a name has the student's sizes."""
    torch.manual_seed(0)
    teacher = roughened(torch_vit.Vit(3, SIDE, 2, WIDTH, HEADS))
    file = saved(teacher.state_dict())
    flags = f"{student_flags(2)} --teacher-model vit --teacher-model-file {file}"
    return taught("two blocks and a ViT", clear_student(2), flags, answers_of(teacher, noise()[1]))


def one_block_predicts():
    student, pixels, folder = one_block().student, noise()[1], new_folder()
    files = [folder / f"{i}.png" for i in range(SAMPLES)]
    for file, image in zip(files, ((pixels + 1) * 127.5).round().byte(), strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file)
    flags = f"{student_flags(1)} --checkpoint {saved(student.state_dict())}"
    answers = json.loads(ours(f"predict --json {flags}", *files))
    own = torch.tensor([answer["probabilities"] for answer in answers])
    gap = (own - answers_of(student, pixels).softmax(1)).abs().max().item()
    print(f"one block: probabilities differ by {gap:.1e}")
    assert gap <= 1e-5


def first_weights():
    """The step is too small to change a weight."""
    out = new_folder()
    flags = f"{student_flags(2)} --hidden-size 64 --data_dir {noise()[0]} --epochs 1 --lr 1e-20"
    ours(f"{flags} --device cpu --output-dir {out}")
    own = load_file(out / "model.safetensors")
    torch.manual_seed(0)
    for name, theirs in binary_twin.Student(3, SIDE, 2, 64, HEADS).state_dict().items():
        if theirs.min() == theirs.max():
            assert (own[name] - theirs).abs().max() < 1e-12, name
        else:
            assert abs(own[name].std() / theirs.std() - 1) < 4 / theirs.numel() ** 0.5, name


def steps_on_the_cpu():
    for path in ["", "--reference"]:
        one_block().expect(f"--device cpu {path}")
        for ranks in [1, 3]:
            student_of_a_vit().expect(f"--device cpu {path}", ranks=ranks)


def steps_on_the_emulator():
    one_block().expect("", emulated=True)
    step = student_of_a_vit()
    for ranks in [1, 3]:
        step.expect("", ranks=ranks, emulated=True)

    # In bf16 some signs flip, so the step can only point the same way.
    _, own, loss = step.run("--precision bf16", emulated=True)
    moves = [
        torch.cat([(end[name] - step.start[name]).flatten() for name in step.start]).double()
        for end in [own, step.end]
    ]
    cosine = torch.cosine_similarity(*moves, dim=0).item()
    gap = abs(loss - step.loss)
    print(f"bf16: the loss differs by {gap:.1e}, and the steps' cosine is {cosine:.3f}")
    assert 1e-6 < gap < 0.05 and cosine > 0.9


class Mlp(nn.Module):
    FLAGS = "--model mlp --hidden 9"

    def __init__(self):
        super().__init__()
        self.net = torch_models.dense([3 * SIDE * SIDE, 9, CLASSES])

    def forward(self, images):
        return self.net(images.flatten(1))


def a_resnet_teaches_an_mlp():
    """The teacher's batch norms must use their running statistics, which are not the batch's."""
    teacher = torch_models.convolutional("resnet18", 3, SIDE)
    for name, tensor in teacher.named_buffers():
        if "running" in name:
            tensor += 0.2 * torch.rand_like(tensor)
    file = saved(teacher.state_dict())
    flags = f"{Mlp.FLAGS} {INPUT} --teacher-model resnet18 --teacher-model-file {file}"
    taught("an mlp and a resnet18", Mlp(), flags, answers_of(teacher, noise()[1])).expect()


def mixed_labels_count_a_tenth():
    teacher, file = torch_models.Cnn(3, SIDE), new_folder() / "cnn.safetensors"
    teacher.net[-1].weight.data *= 50
    save_file(teacher.state_dict(), file)
    flags = f"{Mlp.FLAGS} --teacher-model cnn --teacher-model-file {file}"
    step = Step("an mlp and a cnn, mixed", Mlp(), f"{flags} --mixup 5 --label-smoothing 0.1")
    out, _, _ = step.run("--device cpu --dump-batches 1")
    batch = load_file(out / "batch-0.safetensors")
    pixels, labels = batch["pixel_values"].double(), batch["labels"].double()
    assert labels[0].max() < 0.85
    targets = 0.9 * answers_of(teacher, pixels).softmax(1) + 0.1 * labels
    step.take(lambda net: cross_entropy(net(pixels), targets))
    for ranks in [1, 3]:
        step.expect(ranks=ranks)


def a_teacher_of_hugging_faces():
    """As in the DeiT job: a folder has its sizes, and a .pth its weights. Both differ from ours."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 3, "patch_size": 12}
    sizes |= {"intermediate_size": 40, "image_size": SIDE, "num_labels": CLASSES}
    config = transformers.ViTConfig(**sizes, layer_norm_eps=1e-2)
    teacher, folder = roughened(transformers.ViTForImageClassification(config)), new_folder()
    teacher.save_pretrained(folder)
    file = saved(load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    flags = f"{student_flags(1)} --teacher-model {folder} --teacher-model-file {file}"
    logits = answers_of(teacher, noise()[1]).logits
    taught("one block and Hugging Face's ViT", one_block().student, flags, logits).expect()


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_named(globals())
