"""Times both passes of a trainer's whole model at H = 4096 with 8,192 tokens in bf16.

    python -m benchmarks.integrations.trainers {megatron,nemo} [--kernels] [--out FILE]
    python -m benchmarks.integrations.trainers {megatron,nemo} --train

The forms are "plain", without mHC; "stock"; "patched"; and "fused", the trainer's own kernels. A
step has no optimizer, and the vocabulary is small, so neither dilutes what mHC adds. `--train`
instead trains a smaller model, stock and patched, and fails unless both learn along one curve.
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.kernel_list import compare_kernels, list_kernels, record_kernels
from benchmarks.timing import in_turn, machine

FORMS = "plain", "stock", "patched", "fused"
TIMED = {"hidden": 4096, "layers": 4, "vocabulary": 1024, "sequence": 4096}
TRAINED = {"hidden": 512, "layers": 2, "vocabulary": 256, "sequence": 512}
BATCH, ROUNDS, TRAINING_STEPS = 2, 11, 50
# Between the losses of two forms of one model. A last bit can send a token to another expert.
WORST_GAP, MEAN_GAP = 0.05, 0.01


class Contender:
    """One form of a trainer's model. Those with mHC all start from the same weights."""

    def __init__(self, trainer: Any, form: str, size: dict[str, int], device: torch.device) -> None:
        torch.manual_seed(0)
        self.model: nn.Module = trainer.whole_model(form, **size, device=device)
        self._loss = trainer.loss

    def step(self, tokens: Tensor) -> float:
        """Returns once the GPU has finished."""
        self.model.zero_grad()
        loss = self._loss(self.model, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        loss.backward()
        return loss.item()

    def measure(self, tokens: Tensor) -> tuple[float, float]:
        """A step's milliseconds, and its peak in GiB without the other forms' memory."""
        weights = chain(self.model.parameters(), self.model.buffers())
        others = torch.cuda.memory_allocated() - sum(weight.nbytes for weight in weights)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        self.step(tokens)
        ms = (time.perf_counter() - start) * 1e3
        self.model.zero_grad()
        return ms, (torch.cuda.max_memory_allocated() - others) / 2**30


def make_tokens(size: dict[str, int], seed: int, device: torch.device) -> Tensor:
    """Each is from 1 to 4 more than the last, so a model can bring its loss down to ln 4."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, 5, (BATCH, size["sequence"] + 1), generator=generator)
    tokens[:, 0] = torch.randint(size["vocabulary"], (BATCH,), generator=generator)
    return (tokens.cumsum(1) % size["vocabulary"]).to(device)


def train(trainer: Any, size: dict[str, int], device: torch.device) -> dict[str, list[float]]:
    """The losses of the stock and the patched model, at each step."""
    curves: dict[str, list[float]] = {"stock": [], "patched": []}
    for form, losses in curves.items():
        contender = Contender(trainer, form, size, device)
        optimizer = torch.optim.AdamW(contender.model.parameters(), lr=0.25 / size["hidden"])
        with torch.compiler.set_stance("force_eager"):  # compiling would outlast the training
            for seed in range(TRAINING_STEPS):
                losses.append(contender.step(make_tokens(size, seed, device)))
                optimizer.step()
    return curves


def check_curves(stock: list[float], patched: list[float]) -> None:
    check_losses(zip(stock, patched, strict=True))
    if not patched[-1] < patched[0] / 2:
        raise SystemExit(f"the loss went from {patched[0]:.3f} only to {patched[-1]:.3f}")


def check_losses(pairs: Iterable[tuple[float, float]]) -> None:
    gaps = [abs(other / stock - 1) for stock, other in pairs]
    worst, mean = max(gaps), statistics.fmean(gaps)
    if not (worst <= WORST_GAP and mean <= MEAN_GAP):
        raise SystemExit(f"the losses stray from stock by {mean:.1%}, and by {worst:.1%} at worst")


def warm_up(
    make: Callable[[str], Contender], forms: Iterable[str], tokens: Tensor
) -> dict[str, Contender]:
    """Those forms that run here."""
    contenders, losses = {}, {}
    for form in forms:
        try:
            contender = make(form)
            losses[form] = contender.step(tokens)
        except Exception as error:
            if form != "fused":
                raise
            print(f"The trainer's fused path does not run here: {error!r}")
        else:
            contender.model.zero_grad()
            contenders[form] = contender
    if "stock" in losses:
        check_losses((losses["stock"], loss) for form, loss in losses.items() if form != "plain")
    return contenders


def measure(contenders: dict[str, Contender], tokens: Tensor) -> dict[str, dict[str, float]]:
    """The first round is left out."""
    measures = {form: partial(each.measure, tokens) for form, each in contenders.items()}
    return {
        form: {"step_ms": statistics.median(ms for ms, _ in rounds[1:]), "peak_gib": rounds[-1][1]}
        for form, rounds in in_turn(measures, 1 + ROUNDS).items()
    }


def print_table(rows: dict[str, dict[str, float]]) -> None:
    print("| Form | Step, ms | Over plain | Peak, GiB |\n|---|--:|--:|--:|")
    for form, row in rows.items():
        over = f"{row['step_ms'] / rows['plain']['step_ms'] - 1:+.1%}" if "plain" in rows else ""
        print(f"| {form} | {row['step_ms']:.1f} | {over} | {row['peak_gib']:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trainer", choices=["megatron", "nemo"])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--layers", type=int, default=TIMED["layers"])
    parser.add_argument("--kernels", action="store_true", help="list what patched adds to plain")
    parser.add_argument("--train", action="store_true", help="compare loss curves, not times")
    parser.add_argument("--out", type=Path, help="save the results as JSON")
    args = parser.parse_args()
    if args.kernels and not {"plain", "patched"} <= set(args.forms):
        parser.error("--kernels needs the forms plain and patched")

    trainer = importlib.import_module(f"benchmarks.models.{args.trainer}")
    device = torch.device("cuda")
    size = TRAINED if args.train else TIMED | {"layers": args.layers}
    results: dict[str, Any]
    with getattr(trainer, "process_groups", nullcontext)(device):
        if args.train:
            results = train(trainer, size, device)
            for form, losses in results.items():
                print(f"{form:8}", *(f"{loss:.3f}" for loss in losses[::7]))
            check_curves(**results)
        else:
            tokens = make_tokens(size, 0, device)
            make = partial(Contender, trainer, size=size, device=device)
            contenders = warm_up(make, args.forms, tokens)
            print_table(results := measure(contenders, tokens))
            if args.kernels:
                pair = "patched", "plain"
                kernels = (record_kernels(partial(contenders[form].step, tokens)) for form in pair)
                print(list_kernels(*pair, compare_kernels(*kernels)))
    if args.out:
        described = {"machine": machine(), "model": size | {"batch": BATCH}}
        args.out.write_text(json.dumps(described | results, indent=1) + "\n")


if __name__ == "__main__":
    main()
