"""Speed and peak memory of whole processes, beside llm-compressor and `cp`. Linux only; needs about 25 GB of disk.

Every timed command starts with its input dropped from the page cache (or read into it, where it says "cached"),
and ends with `sync`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
OURS = [sys.executable, "-m", "rbln_quant"]
CONVERSIONS = {
    "bf16": ["quantize", "--weights", "fp8"],
    "block-fp8": ["convert"],
    "tensor-fp8": ["convert"],
    "gptq": ["convert"],
}
CALIBRATIONS = {"fp8": ["--weights", "fp8", "--activations", "fp8", "--kv-cache", "fp8"], "int4": ["--weights", "int4"]}
SECTIONS = ("disk", "rounding", "conversion", "depth", "calibration", "layer", "startup")


@dataclass
class Run:
    seconds: float
    memory: float  # GB

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.memory:.2f} GB"


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


class Bench:
    def __init__(self, args, work):
        self.args, self.work, self.out = args, work, work / "out"

    def timed(self, words, source=None, keep=False, cached=False):
        """This process stays small, since a child's peak memory starts from its parent's."""
        os.sync()
        for file in source.iterdir() if source else ():
            with file.open("rb") as handle:
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while cached and handle.read(1 << 22):
                    pass
        with (self.work / "log").open("w") as log:
            start, process = time.perf_counter(), subprocess.Popen(words, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            os.sync()
        run = Run(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)
        if status:
            sys.exit(f"{words} failed:\n{(self.work / 'log').read_text()[-2000:]}")
        if not keep:
            shutil.rmtree(self.out, ignore_errors=True)
        return run

    def model(self, kind, layers):
        folder = self.work / "model"
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, HERE / "models.py", folder, kind, str(layers)], check=True)
        return folder

    def convert(self, kind, source, **how):
        return self.timed([*OURS, *CONVERSIONS[kind], source, "-o", self.out], source, **how)

    def peer(self, label, ours, mode, source, *more):
        if self.args.peer_python:
            words = [self.args.peer_python, HERE / "peer.py", mode, source, self.out, *more]
            theirs = self.timed(words, source if isinstance(source, Path) else None)
            print(f"| {label} | {ours} | llm-compressor: {theirs} | {theirs.seconds / ours.seconds:.2f}x as fast |")

    def prepare(self):
        """Download the model and compile the kernels, which happens once after an install."""
        for kind in CONVERSIONS if {"depth", "conversion"} & {*self.args.only} else ["bf16"]:
            self.convert(kind, self.model(kind, 1))
        download = f"import subjects; print(subjects.downloaded({self.args.model!r}))"
        self.args.model = subprocess.check_output([sys.executable, "-c", download], cwd=HERE, text=True).strip()
        small, few = self.work / "small", ["--samples", "1", "--seq-len", "16"]
        make = f"import subjects, pathlib; subjects.first_layers({self.args.model!r}, 1, pathlib.Path({str(small)!r}))"
        self.timed(["env", f"PYTHONPATH={HERE}", sys.executable, "-c", make])
        for mode in CALIBRATIONS:
            self.timed([*OURS, "quantize", small / "source", "-o", self.out, *CALIBRATIONS[mode], *few])

    def depth(self):
        for kind in CONVERSIONS:
            shallow, deep = (self.convert(kind, self.model(kind, layers)) for layers in (2, 20))
            print(
                f"| {kind}, 20 layers | {deep} | 2 layers: {shallow} | {deep.memory / shallow.memory:.2f}x the memory |"
            )

    def disk(self):
        file, blocks = self.work / "zeros", ["bs=16M", "count=128"]
        writing = self.timed(["dd", "if=/dev/zero", f"of={file}", "oflag=direct", *blocks])
        reading = self.timed(["dd", f"if={file}", "of=/dev/null", "iflag=direct", *blocks])
        read, written = (file.stat().st_size / 1e9 / run.seconds for run in (reading, writing))
        print(f"| the disk | | reads {read:.2f} GB/s, writes {written:.2f} GB/s | |")
        file.unlink()

    def against_copying(self, kind, source, cached=False):
        ours, copy = self.convert(kind, source, keep=True, cached=cached), self.work / "copy"
        larger = max(source, self.out, key=size)
        label = f"{kind}, {size(source) / 1e9:.1f} to {size(self.out) / 1e9:.1f} GB" + (", cached" if cached else "")
        copied = size(larger)
        copying = self.timed(["cp", "-r", "--reflink=never", larger, copy], larger, cached=cached)
        shutil.rmtree(copy)
        ratio = ours.seconds / copying.seconds
        print(f"| {label} | {ours} | cp of {copied / 1e9:.1f} GB: {copying.seconds:.1f} s | {ratio:.2f}x the time |")
        return label, ours

    def rounding(self):
        source = self.model("bf16", 16)
        label, ours = self.against_copying("bf16", source)
        self.against_copying("bf16", source, cached=True)
        self.peer(label, ours, "model-free", source)

    def conversion(self):
        for kind in list(CONVERSIONS)[1:]:
            self.against_copying(kind, self.model(kind, 16))

    def calibration(self):
        model, text = self.args.model, self.args.text
        for mode, options in CALIBRATIONS.items():
            words = [*OURS, "quantize", model, "-o", self.out, *options, "--data", text, "--samples", "32"]
            ours = self.timed(words)
            if not self.args.peer_python:
                print(f"| {mode} calibration | {ours} | | |")
            self.peer(f"{mode} calibration", ours, mode, model, text)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = self.timed(words)
            finally:
                busy.kill()
        print(
            f"| {mode} calibration, beside a busy process | {beside} | alone | "
            f"{beside.seconds / ours.seconds:.2f}x the time |"
        )

    def layer(self):
        source, data, chance = self.model("bf16", 1), self.work / "ids.jsonl", random.Random(0)
        data.write_text("".join(json.dumps(chance.choices(range(32000), k=512)) + "\n" for _ in range(32)))
        for mode, options in CALIBRATIONS.items():
            ours = self.timed([*OURS, "quantize", source, "-o", self.out, *options, "--data", data], source)
            print(f"| {mode} calibration, one 8B layer | {ours} | | |")

    def startup(self):
        for words in (["--help"], ["inspect", self.model("gptq", 4)]):
            print(f"| {words[0]} | {min(self.timed([*OURS, *words]).seconds for _ in range(5)):.2f} s | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on")
    parser.add_argument("--peer-python", help="a Python with llm-compressor; without it the peer is left out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--work", type=Path, default=Path("out"), help="a folder on the disk to measure")
    parser.add_argument("--no-bf16", action="store_true", help="as on a processor without those instructions")
    args = parser.parse_args()
    if args.no_bf16:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"
    args.work.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print("| Job | Ours | Beside | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        for section in ("prepare", *args.only):
            getattr(Bench(args, Path(work)), section)()


if __name__ == "__main__":
    main()
