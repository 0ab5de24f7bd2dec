"""Run the benchmarks in turn, on small, large and odd inputs, and print their tables.

It takes hours on two cores; name parts to run only those. Needs torch, torchvision, nnunetv2,
monai, nibabel and GNU time.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

PUBLISHED = (
    "unet-2d:4:224x224 dae-former:4:224x224 fct:4:224x224 lka:4:224x224 d-lka:4:224x224 "
    "unet-3d:2:64x64x64 cats-v2:2:64x64x64"
)
SMALL_AND_ODD = (
    "unet-2d:12:96x160 dae-former:3:96x160 fct:3:96x160 lka:3:96x160 d-lka:3:96x160 "
    "unet-3d:1:40x56x40 cats-v2:1:32x64x96"
)
STEP = "step.py --steps 5 --rounds 1 --mode eager-f32,compiled-f32"
JOB = "nnunet.py {hippocampus} --steps 1500"
# A part's commands. `{...}` is a path from the flags.
PARTS = {
    "step": [f"{STEP} {PUBLISHED} {SMALL_AND_ODD}"],
    "bf16": [f"{STEP.replace('f32', 'bf16')} {PUBLISHED}"],
    "infer": [f"{STEP} --infer {PUBLISHED} {SMALL_AND_ODD}"],
    "train": ["train.py 12:48x80:300 4:224x224:60"],
    "patches": ["patches.py 56x40:10000 320x256:1000 40x56x40:1000 20x160x192:200 128x128x128:100"],
    "stages": ["stages.py {hippocampus} {model}"],
    "job": [f"{JOB} --configuration 2d --batch 32", f"{JOB} --configuration 3d_fullres --batch 2"],
    "api": ["api.py 10:2 250:20"],
    "score": ["score.py {masks}"],
    "all-reduce": ["all_reduce.py"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--hippocampus", help="the Decathlon's Task04_Hippocampus")
    parser.add_argument("--model", help="nnU-Net's 2d results folder for that, with fold 0")
    parser.add_argument("--masks", help="a folder of binary .nii.gz masks")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    paths = {name: shlex.quote(path) for name, path in vars(args).items() if isinstance(path, str)}
    try:
        lines = [own.format(**paths) for part in args.parts or PARTS for own in PARTS[part]]
    except KeyError as error:
        parser.error(f"give --{error.args[0]}, or name parts that do without it")
    for line in lines:
        print(f"\n`{line}`\n", flush=True)
        script, *flags = shlex.split(line)
        command = [sys.executable, str(Path(__file__).with_name(script)), *flags]
        subprocess.run([*command, "--willis", args.willis], check=True)


if __name__ == "__main__":
    main()
