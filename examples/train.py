"""Trains a small byte-level transformer whose residual path is slotmap's mHC modules.

    python examples/train.py                  # on Python's own documentation
    python examples/train.py --text book.txt --reference --log reference.json

On a GPU the model has 100 million parameters and computes in bf16. On the CPU it is tiny.
"""

import argparse
import json
import math
import resource
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from slotmap import mhc, reference

VOCABULARY = 256
HEAD_SIZE = 64
UNTIMED_STEPS = 3


@dataclass(frozen=True)
class Size:
    hidden: int
    layers: int
    context: int
    batch: int
    steps: int
    learning_rate: float


SIZES = {
    "full": Size(hidden=1024, layers=8, context=512, batch=16, steps=300, learning_rate=5e-4),
    "small": Size(hidden=64, layers=2, context=16, batch=32, steps=300, learning_rate=4e-3),
}


class Attention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, hidden: int, connection: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.attn_hc, self.ffn_hc = connection(hidden), connection(hidden)
        self.attn_gain, self.ffn_gain = (nn.Parameter(torch.ones(hidden)) for _ in range(2))
        self.attention = Attention(hidden)
        self.mlp = nn.Sequential(
            nn.Linear(hidden, 4 * hidden, bias=False),
            nn.GELU(),
            nn.Linear(4 * hidden, hidden, bias=False),
        )

    def forward(self, x: Tensor, *streams: Tensor) -> tuple[Tensor, ...]:
        x, *rest = self.attn_hc(x, *streams, norm_weight=self.attn_gain)
        x, *rest = self.ffn_hc(self.attention(x), *rest, norm_weight=self.ffn_gain)
        return self.mlp(x), *rest


class Transformer(nn.Module):
    def __init__(self, size: Size, form: str, dtype: torch.dtype) -> None:
        super().__init__()
        connection, head = FORMS[form]
        self.dtype = dtype  # of the activations; the weights are fp32
        self.embedding = nn.Embedding(VOCABULARY, size.hidden)
        self.positions = nn.Embedding(size.context, size.hidden)
        self.blocks = nn.ModuleList(Block(size.hidden, connection) for _ in range(size.layers))
        self.hc_head = head(size.hidden)
        self.gain = nn.Parameter(torch.ones(size.hidden))
        self.output = nn.Linear(size.hidden, VOCABULARY, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of `[batch, context + 1]` from those before it."""
        with torch.autocast(windows.device.type, self.dtype, enabled=self.dtype != torch.float32):
            x = self.embedding(windows[:, :-1]) + self.positions.weight
            state = (x.to(self.dtype),)  # the streams keep this dtype
            for block in self.blocks:
                state = block(*state)
            logits = self.output(self.hc_head(*state, norm_weight=self.gain))
        return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


# The two forms to compare with. Each takes the calls that slotmap's modules take.


class ReferenceConnection(mhc.HyperConnection):
    def forward(self, x: Any, *streams: Any, norm_weight: Tensor | None = None, **_: Any) -> Any:
        residual = reference.post(x, *streams) if streams else torch.stack([x] * 4, -2)
        new = reference.pre(residual, self.fn, self.scale, self.base, norm_weight=norm_weight)
        return new.layer_input, residual, new.post_mix, new.comb_mix


class ReferenceHead(mhc.HyperHead):
    def forward(self, x: Any, *streams: Any, norm_weight: Tensor | None = None, **_: Any) -> Tensor:
        residual = reference.post(x, *streams)
        return reference.head(residual, self.fn, self.scale, self.base, norm_weight=norm_weight)


class PlainConnection(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden

    def forward(self, x: Tensor, *streams: Tensor, norm_weight: Tensor) -> Any:
        residual = streams[0] + x if streams else x
        with torch.autocast(x.device.type, enabled=False):  # to keep torch's fused bf16 kernel
            return F.rms_norm(residual, [self.hidden], norm_weight.to(x.dtype), 1e-6), residual


class PlainHead(PlainConnection):
    def forward(self, x: Tensor, *streams: Tensor, norm_weight: Tensor) -> Tensor:
        return super().forward(x, *streams, norm_weight=norm_weight)[0]


FORMS: dict[str, tuple[Callable[[int], nn.Module], Callable[[int], nn.Module]]] = {
    "slotmap": (mhc.HyperConnection, mhc.HyperHead),
    "reference": (ReferenceConnection, ReferenceHead),
    "no mHC": (PlainConnection, PlainHead),
}


def make_model(size: Size, form: str, seed: int, device: torch.device) -> Transformer:
    """For one seed, the weights that the forms have in common are equal."""
    torch.manual_seed(seed)
    with device:
        model = Transformer(size, form, torch.bfloat16 if device.type == "cuda" else torch.float32)
    torch.manual_seed(seed + 1)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
    return model


def make_optimizer(model: nn.Module, size: Size) -> tuple[torch.optim.Optimizer, Any]:
    """AdamW, which leaves `scale`, `base` and the gains undecayed; a warm-up, then a cosine."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, size.learning_rate, betas=(0.9, 0.95), fused=True)

    def factor(step: int) -> float:
        progress = (step + 1) / size.steps
        return min(10 * progress, 0.55 + 0.45 * math.cos(math.pi * progress))

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def train(text: bytes, size: Size, form: str, seed: int, device: torch.device) -> dict[str, Any]:
    """Trains on the first nine tenths of the text, and then measures the loss on the rest."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    held_out = len(text) // 10
    windows = tokens[:-held_out].unfold(0, size.context + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    batches = torch.randint(len(windows), (size.steps, size.batch), generator=generator).to(device)
    model = make_model(size, form, seed, device)
    optimizer, schedule = make_optimizer(model, size)

    losses = torch.empty(size.steps, device=device)
    for step in (progress := trange(size.steps, desc=form, unit="step")):
        if step == UNTIMED_STEPS:
            start = clock(device)
        loss = model(windows[batches[step]].long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses[step] = loss.detach()
        if step % 10 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    seconds = clock(device) - start

    return {
        "tokens_per_second": (size.steps - UNTIMED_STEPS) * size.batch * size.context / seconds,
        "peak_gib": peak_bytes(device) / 2**30,
        "held_out_loss": evaluate(model, tokens[-held_out:], size),
        "losses": losses.tolist(),
    }


@torch.no_grad()
def evaluate(model: nn.Module, tokens: Tensor, size: Size) -> float:
    windows = tokens.unfold(0, size.context + 1, size.context)[: 16 * size.batch]
    total = sum(model(batch.long()).item() * len(batch) for batch in windows.split(size.batch))
    return total / len(windows)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_bytes(device: torch.device) -> int:
    """On the CPU it is the whole process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    forms = parser.add_mutually_exclusive_group()
    flag: dict[str, Any] = {"dest": "form", "action": "store_const", "default": "slotmap"}
    forms.add_argument("--reference", const="reference", help="mHC in plain torch", **flag)
    forms.add_argument("--no-mhc", const="no mHC", help="an ordinary residual", **flag)
    parser.add_argument("--text", type=Path, help="default: Python's documentation topics")
    parser.add_argument("--size", choices=SIZES, help="default: full on a GPU, small on the CPU")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="save the run as JSON, for plot_losses.py")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    size = SIZES[args.size or ("full" if on_gpu else "small")]
    if args.steps is not None:
        size = replace(size, steps=args.steps)
    if size.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be more than {UNTIMED_STEPS}, got {size.steps}")
    if args.log and (args.log.is_dir() or not args.log.parent.is_dir()):
        parser.error(f"--log must name a file in a folder that exists, got {args.log}")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(text) < (shortest := 10 * (size.context + 1)):
        parser.error(f"--text must have at least {shortest} bytes, got {len(text)}")

    run = train(text, size, args.form, args.seed, torch.device("cuda" if on_gpu else "cpu"))
    print(
        f"{args.form}: held-out loss {run['held_out_loss']:.3f}, "
        f"{run['tokens_per_second']:,.0f} tokens a second, peak memory {run['peak_gib']:.2f} GiB"
    )
    if args.log:
        machine = torch.cuda.get_device_name() if on_gpu else "CPU"
        setup = {"device": machine, "text_bytes": len(text)} | asdict(size)
        args.log.write_text(
            json.dumps({"form": args.form, "seed": args.seed, "setup": setup} | run)
        )


if __name__ == "__main__":
    main()
