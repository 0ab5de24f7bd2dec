"""Time a training step (or inference) on random data and print one JSON line."""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from cats_v2 import CATSv2
from dae_former import DAEFormer
from fct import FCT
from lka import LKANet
from unet import isotropic_unet

CHANNELS, CLASSES = 1, 2
MODES = "eager-f32", "eager-bf16", "compiled-bf16", "compiled-f32"
LAYOUTS = "channels-last", "contiguous"
DEFORMS = "grid-sample", "torchvision"

# The default size, and the number that must divide every side.
MODELS = {
    "unet-2d": ((224, 224), 2),
    "unet-3d": ((128, 128, 128), 2),
    "dae-former": ((224, 224), 16),
    "fct": ((224, 224), 32),
    "lka": ((224, 224), 32),
    "d-lka": ((224, 224), 32),
    "cats-v2": ((128, 128, 64), 32),
}


def changed(args: argparse.Namespace, **changes: str) -> argparse.Namespace:
    return argparse.Namespace(**vars(args) | changes)


def build(args: argparse.Namespace) -> nn.Module:
    if args.model.startswith("unet"):
        return isotropic_unet(CHANNELS, CLASSES, args.size)
    if args.model == "dae-former":
        return DAEFormer(CLASSES)
    if args.model == "fct":
        return FCT(CHANNELS, CLASSES, args.size[1])
    if args.model == "cats-v2":
        return CATSv2(CHANNELS, CLASSES, args.size)
    return LKANet(CLASSES, args.size, args.deform if args.model == "d-lka" else None)


def segmentation_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """0.6 Dice + 0.4 cross-entropy, as the authors of DAE-Former define it."""
    log_p = F.log_softmax(logits.float().flatten(2), 1)
    classes = torch.arange(logits.shape[1], device=logits.device)
    p, target = log_p.exp(), (labels.flatten(1)[:, None] == classes[:, None]).float()
    dice = (2 * (p * target).sum((0, 2)) + 1e-5) / ((p * p + target).sum((0, 2)) + 1e-5)
    return 0.6 * (1 - dice.mean()) - 0.4 * (log_p * target).sum() / labels.numel()


def count(args: argparse.Namespace) -> tuple[int, float]:
    """The parameters, and twice the multiply-adds of one sample's forward pass in billions."""

    def deformable(_: Any, weight: torch.Size, *__: Any, out_shape: torch.Size, **___: Any) -> int:
        return 2 * out_shape.numel() * weight[1:].numel()

    network = build(changed(args, deform="torchvision")).to("meta").eval()
    formulas = {torch.ops.torchvision.deform_conv2d: deformable}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        network(torch.empty(1, CHANNELS, *args.size, device="meta"))
    return sum(p.numel() for p in network.parameters()), counter.get_total_flops() / 1e9


def make_step(args: argparse.Namespace) -> Callable[[], Tensor]:
    """A new network and batch, and the function that runs one step on them."""
    memory_format = torch.contiguous_format
    if args.layout == "channels-last":
        memory_format = torch.channels_last if len(args.size) == 2 else torch.channels_last_3d
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    images = torch.randn(args.batch, CHANNELS, *args.size, device=args.device)
    images = images.to(memory_format=memory_format)
    labels = torch.randint(CLASSES, (args.batch, *args.size), device=args.device)
    network = build(args).train(not args.infer)
    network.to(args.device, memory_format=memory_format)

    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    criterion = segmentation_loss
    if dist.is_initialized() and not args.infer:
        network = DistributedDataParallel(
            network, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    if args.mode.startswith("compiled"):
        network = torch.compile(network, dynamic=False, mode=args.compile_mode)
        criterion = torch.compile(criterion, dynamic=False)

    def forward() -> Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.mode.endswith("bf16")):
            return network(images)

    def train() -> Tensor:
        optimizer.zero_grad()
        loss = criterion(forward(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return torch.no_grad()(forward) if args.infer else train


def run(step: Callable[[], Tensor], steps: int, device: str) -> list[float]:
    """The seconds that each of `steps` steps took."""
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        result = step()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not result.isfinite().all():
        raise RuntimeError("the step's result is not finite")
    return seconds


def across_ranks(values: list[float], device: str) -> list[float]:
    """The element-wise maximum over all ranks."""
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def fastest(args: argparse.Namespace, option: str, values: Sequence[str]) -> str:
    """The value of `option` that gives the shortest step in eager mode."""
    eager = args.mode.replace("compiled", "eager")
    trials = (changed(args, mode=eager, **{option: value}) for value in values)
    steps = 5 if args.device == "cuda" else 2
    seconds = [min(run(make_step(trial), steps, args.device)) for trial in trials]
    return min(zip(across_ranks(seconds, args.device), values))[1]


def choose_variants(args: argparse.Namespace) -> None:
    """Fill in the layout and the deformable layer, by a short trial where the winner varies."""
    # Eager instance norm converts to the contiguous layout, which may cost more than is gained.
    doubtful = args.mode.startswith("eager") and args.model in ("unet-2d", "unet-3d", "cats-v2")
    if not args.layout:
        args.layout = fastest(args, "layout", LAYOUTS) if doubtful else "channels-last"
    if args.model != "d-lka":
        args.deform = None
    elif not args.deform:  # torchvision's CPU kernel is several times slower.
        args.deform = "grid-sample" if args.device == "cpu" else fastest(args, "deform", DEFORMS)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> tuple[int, ...]:
    return tuple(positive(side) for side in text.split("x"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mode", choices=MODES, default="eager-f32")
    parser.add_argument("--batch", type=positive, default=2, help="samples per process")
    parser.add_argument("--size", type=size, help="such as 224x224 or 128x128x64")
    parser.add_argument("--threads", type=positive, help="CPU threads per process")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--warmup", type=positive, default=3, help="untimed steps")
    parser.add_argument("--infer", action="store_true", help="time the forward pass only")
    parser.add_argument("--layout", choices=LAYOUTS, help="override the memory format")
    parser.add_argument("--deform", choices=DEFORMS, help="override D-LKA's deformable layer")
    parser.add_argument("--compile-mode", default="default", help="torch.compile's mode")
    parser.add_argument(
        "--wait", action="store_true", help="once it has compiled, print a line and wait for one"
    )
    args = parser.parse_args()

    (default_size, multiple), cuda = MODELS[args.model], args.device == "cuda"
    args.size = args.size or default_size
    if len(args.size) != len(default_size) or any(side % multiple for side in args.size):
        parser.error(f"{args.model} needs {len(default_size)} sides, multiples of {multiple}")
    if cuda and not torch.cuda.is_available():
        parser.error("CUDA is not available")
    try:
        parameters, gflop = count(args)
    except ValueError as error:
        parser.error(str(error))

    if args.threads:
        torch.set_num_threads(args.threads)
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.allow_tf32 = True
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if cuda else "gloo")
    ranks = dist.get_world_size() if dist.is_initialized() else 1

    is_compiled = args.mode.startswith("compiled")
    if args.wait and not is_compiled:
        input("ready\n")
    choose_variants(args)
    step = make_step(args)
    warmup = sum(run(step, args.warmup, args.device))
    if args.wait and is_compiled:
        torch.cuda.empty_cache()
        input("ready\n")
        run(step, args.warmup, args.device)
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    median = statistics.median(across_ranks(run(step, args.steps, args.device), args.device))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    (peak,) = across_ranks([torch.cuda.max_memory_allocated() if cuda else resident], args.device)

    report = {
        "model": args.model,
        "device": torch.cuda.get_device_name() if cuda else "cpu",
        "mode": args.mode,
        "compile_mode": args.compile_mode if args.mode.startswith("compiled") else None,
        "infer": args.infer,
        "layout": args.layout,
        "deform": args.deform,
        "size": "x".join(map(str, args.size)),
        "batch": args.batch,
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "steps": args.steps,
        "median_step_ms": round(1e3 * median, 3),
        "samples_per_s": round(ranks * args.batch / median, 3),
        "peak_memory_mib": round(peak / 2**20),
        "gflop_per_step": round(ranks * args.batch * gflop * (1 if args.infer else 3), 2),
        "parameters": parameters,
        "warmup_s": round(warmup, 1),
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        "cuda": torch.version.cuda if cuda else None,
        "cudnn": torch.backends.cudnn.version() if cuda else None,
    }
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(report))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
