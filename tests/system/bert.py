"""BERT against Hugging Face's transformers, which trains and scores in fp64."""

import copy
import functools
import json
import random
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from fine_tuning_hub import BERT
from fine_tuning_support import new_folder, ours, run_named
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers.models.bert.tokenization_bert_legacy import BasicTokenizer, WordpieceTokenizer
from vit import gap_between, roughened

TWINS = {
    "bert": transformers.BertForPreTraining,
    "megatron-bert": transformers.MegatronBertForPreTraining,
}
WORDS = [f"w{i}" for i in range(60)]
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
# Every rank accumulates, and its last micro-batch is short.
STEPS = f"--train-iters 3 --global-batch-size 10 --batch_size 3 --seq-length 30 {NO_DROPOUT}"
RATES = {"sgd": 0.3, "adamw": 1e-3}


@functools.cache
def toy_corpus():
    folder, chance = new_folder(), random.Random(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(tokens))

    def sentence():
        words = chance.choices(WORDS, k=chance.randint(1, 9))
        return " ".join(word + chance.choice(["", "", "s"]) for word in words)

    documents = ({"text": [sentence() for _ in range(chance.randint(2, 7))]} for _ in range(40))
    (folder / "text.jsonl").write_text("\n".join(map(json.dumps, documents)))
    return f"--data-path {folder} --vocab-file {folder}/vocab.txt --split 3,1 --eval-iters 1"


def tensors_of(net):
    return {name: tensor.detach() for name, tensor in net.named_parameters()}


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@functools.cache
def small_twin(model):
    """Its eps and activation are not our defaults, so they must come from its config.json."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 3, "vocab_size": 70}
    sizes |= {"intermediate_size": 40, "max_position_embeddings": 32, "layer_norm_eps": 1e-3}
    config = TWINS[model].config_class(
        **sizes, hidden_act="gelu" if model == "bert" else "gelu_new"
    )
    net, folder = roughened(TWINS[model](config)).eval(), new_folder()
    net.save_pretrained(folder)
    return net, folder


def their_steps(net, out, optimizer):
    """On our dumped batches, with our defaults for text. Returns the weights and the losses."""
    net = copy.deepcopy(net).double()
    groups = [
        {"params": [w for w in net.parameters() if (w.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in [(True, 0.01), (False, 0)]
    ]
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    update = (sgd if optimizer == "sgd" else functools.partial(torch.optim.AdamW, eps=1e-4))(groups)
    losses = []
    for step in range(3):
        for group in update.param_groups:
            group["lr"] = RATES[optimizer] * (1 - step / 3)
        update.zero_grad()
        batch = load_file(out / f"batch-{step}.safetensors")
        assert (batch["attention_mask"] == 0).any() and (batch["token_type_ids"] == 1).any()
        result = net(**batch)
        result.loss.backward()
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), 1) > 1
        update.step()
        order = result.seq_relationship_logits, batch["next_sentence_label"]
        losses.append([result.loss.item(), torch.nn.functional.cross_entropy(*order).item()])
    return tensors_of(net), np.array(losses)


def expect_their_steps(model, optimizer, more="--device cpu", tolerance=2e-5, **how):
    (net, start), out = small_twin(model), new_folder()
    # The keys' biases have no gradient but for rounding, which a smaller eps would blow up.
    rule = "--momentum 0.9" if optimizer == "sgd" else "--eps 1e-4"
    rule += f" --optimizer {optimizer} --lr {RATES[optimizer]} --log-interval 1 --dump-batches 3"
    ours(f"--init {start} {toy_corpus()} {STEPS} {rule} {more} --save {out}", **how)
    expected, losses = their_steps(net, out, optimizer)

    loaded, report = TWINS[model].from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert load_file(out / "model.safetensors").keys() == expected.keys()
    for key in ["hidden_act", "layer_norm_eps"]:
        assert getattr(loaded.config, key) == getattr(net.config, key)
    gap = gap_between(tensors_of(loaded), expected)
    own = [[line["train_loss"], line["sop_loss"]] for line in lines_of(out / "steps.jsonl")]
    print(f"{model}, {optimizer} {more} {how}: weights differ by {gap:.1e}")
    assert gap <= tolerance and abs(own - losses).max() <= tolerance, (own, losses)
    return gap


def steps_on_the_cpu():
    for model in TWINS:
        expect_their_steps(model, "adamw")
        expect_their_steps(model, "sgd", "--device cpu --reference")
        for ranks in [1, 3]:
            expect_their_steps(model, "sgd", ranks=ranks)


def steps_on_the_emulator():
    for model in TWINS:
        for ranks in [1, 3]:
            expect_their_steps(model, "sgd", "", ranks=ranks, emulated=True)
    assert expect_their_steps("megatron-bert", "sgd", "--fp16", 0.02, emulated=True) > 2e-5


def first_weights():
    """Megatron starts the two projections into the residual smaller."""
    for model, smaller in {"bert": 1, "megatron-bert": 2}.items():
        out = new_folder()
        sizes = "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 16"
        ours(f"--model {model} {sizes} {toy_corpus()} --train-iters 1 --lr 1e-20 --save {out}")
        assert transformers.AutoTokenizer.from_pretrained(out)("W1s").input_ids == [2, 7, 5, 3]
        for name, tensor in tensors_of(TWINS[model].from_pretrained(out)).items():
            if tensor.ndim == 1:
                assert (tensor - name.endswith("weight") * 1).abs().max() < 1e-12, name
            else:
                std = 0.02 / (smaller if "output.dense" in name else 1)
                assert abs(tensor.std() / std - 1) < 4 / tensor.numel() ** 0.5, name


def other_files():
    """A state_dict from DDP, with its tied copies; a model that lacks a head; a tokenizer.json."""
    net, folder = small_twin("bert")
    sizes = "--num-layers 2 --hidden-size 24 --num-attention-heads 3 --ffn-hidden-size 40"
    torch.save({f"module.{name}": w for name, w in net.state_dict().items()}, folder / "ddp.pt")
    part = {name: w for name, w in tensors_of(net).items() if "seq_relationship" not in name}
    save_file(part, folder / "part.safetensors")
    for file, expected in {"ddp.pt": tensors_of(net), "part.safetensors": part}.items():
        out = new_folder()
        flags = f"--model bert {sizes} --init {folder / file} --train-iters 1 --lr 0"
        ours(f"{flags} {toy_corpus()} --save {out}")
        own = load_file(out / "model.safetensors")
        assert gap_between({name: own[name] for name in expected}, expected) == 0
    theirs = new_folder()
    for kind in [TWINS["bert"], transformers.AutoTokenizer]:
        kind.from_pretrained(out).save_pretrained(theirs)
    assert ours("predict w1[MASK] --checkpoint", theirs) == ours(
        "predict w1[MASK] --checkpoint", out
    )


def real_text():
    """Python's language reference. A paragraph is a document."""
    return "\n\n".join(topics.values()).splitlines()


def hard_text():
    """Each character that Python's tables know, alone and within a word; and known traps."""
    known = [
        chr(c) for c in range(sys.maxunicode) if unicodedata.category(chr(c)) not in "Cn Cs Co"
    ]
    lines = [f"a{c}b {c} x" for c in known if c not in "\r\n"]
    lines += [
        "ΟΔΟΣ ΣΑΣ Σ ΑΣ. ΑΣ'Α Α'Σ ΑΣΣ",
        "İstanbul ǅ ẞ ﬁ Ⅷ",
        "e\u0301\u0323 한국어 が",
    ]
    return [*lines, "a" * 200, "a" * 201, "[MASK] [SEP] ##ing", "Naïve tokenizers don't cost $5."]


def tokenizer():
    """transformers' old tokenizer is Google's, once it is given Google's limit and no NFC."""
    file = hf_hub_download(BERT, "vocab.txt")
    ids = {token: i for i, token in enumerate(Path(file).read_text().split("\n"))}
    pieces = functools.cache(WordpieceTokenizer(ids, "[UNK]", 200).tokenize)
    for text, cased in [(real_text(), False), (hard_text(), False), (real_text()[:2000], True)]:
        basic, folder = BasicTokenizer(do_lower_case=not cased), new_folder()
        (folder / "text").write_bytes("\n".join(text).encode())
        kind = "BertWordPieceCase" if cased else "BertWordPieceLowerCase"
        flags = f"--input {folder}/text --output-prefix {folder}/out --tokenizer-type {kind}"
        ours(f"tokenize {flags} --vocab-file", file)
        index = (folder / "out_text_sentence.idx").read_bytes()
        lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34)
        own = np.split(np.fromfile(folder / "out_text_sentence.bin", "<u2"), lengths.cumsum()[:-1])
        theirs = [[ids[p] for word in basic.tokenize(line) for p in pieces(word)] for line in text]
        theirs = [(line, row) for line, row in zip(text, theirs, strict=True) if row]
        for row, (line, expected) in zip(own, theirs, strict=True):
            assert row.tolist() == expected, ascii(line)
        print(f"{len(own)} sentences of {lengths.sum()} tokens have the reference's ids")


def pretrained():
    folder, out = new_folder(), new_folder()
    (folder / "text").write_text("\n".join(real_text()))
    flags = f"--data-path {folder} --seq-length 64 --batch_size 4 --eval-iters 0 {NO_DROPOUT}"
    steps = "--train-iters 1 --dump-batches 1 --optimizer sgd --device cpu"
    ours(f"--init hf-hub:{BERT} {flags} {steps} --save {out}")
    net = transformers.BertForPreTraining.from_pretrained(BERT).eval().requires_grad_(False)
    theirs = net(**load_file(out / "batch-0.safetensors")).loss.item()
    own = lines_of(out / "metrics.jsonl")[0]["train_loss"]
    print(f"the first loss is {own:.6f}, and Hugging Face's {theirs:.6f}")
    assert abs(own - theirs) < 2e-5

    texts = ["The capital of France is [MASK].", "[MASK] likes the [MASK]"]
    answers = json.loads(ours(f"predict --json --checkpoint hf-hub:{BERT}", *texts))
    assert answers[0]["tokens"][0]["token"] == "paris" and len(answers) == 3
    for answer in answers:
        inputs = transformers.AutoTokenizer.from_pretrained(out)(
            answer["text"], return_tensors="pt"
        )
        logits = net(**inputs).prediction_logits[inputs.input_ids == 103][answer["mask"]]
        for token in answer["tokens"]:
            assert abs(logits.softmax(0)[token["id"]] - token["probability"]) < 1e-4, answer


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    run_named(globals())
