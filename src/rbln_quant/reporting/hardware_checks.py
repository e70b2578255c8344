"""What `verify` and `selftest` found, for a terminal."""

from collections.abc import Iterator

from ..results import Recorded, Selftest, Speed, Verification
from .summaries import next_lines, row
from .usage import argument, command


def speed_words(speed: Speed) -> str:
    rate = f", then {speed['tokens_per_second']:.1f} tokens a second" if speed["tokens_per_second"] else ""
    return f"{speed['time_to_first_token']:.3f} s to the first token{rate}, for one short request"


def recorded(result: Recorded) -> Iterator[str]:
    yield f"Wrote {result['recording']}: the server's answers to {result['prompts']} prompts. Nothing is scored yet."
    yield row("speed", speed_words(result["speed"]))
    yield row("load test", result["bench_command"])
    line = command("verify", "FOLDER", "--recording", argument(result["recording"]))
    yield from next_lines(f"{line}    # where the folder is, as it was before any compiling")


def verified(result: Verification) -> Iterator[str]:
    yield f"The server {'computes' if result['passed'] else 'does NOT compute'} the model of {result['checkpoint']}."
    for kind, found in result["agreement"].items():
        yield row(
            kind,
            f"{found['gap']:.4f} nats from the simulator, where bfloat16 gives {found['noise']:.4f}; top-1 "
            f"{found['top1']:.1%}, on {found['tokens']} tokens after prompts of up to {found['longest_prompt']}",
        )
    yield row("speed", speed_words(result["speed"]))
    yield from (f"  - {detail}" for detail in result["details"])
    page = [command("report", argument(result["checkpoint"]), "-o", "report.html")] if result["saved"] else []
    if lines := [*page, *filter(None, [result["bench_command"]])]:
        yield from next_lines(*lines)


def selftested(result: Selftest) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items() if version)
    yield f"{result['npu']}, with {versions}:"
    for claim in result["claims"]:
        status = claim["status"] if claim["status"] == "holds" or not claim["needed"] else claim["status"].upper()
        aside = "" if claim["needed"] else " No default relies on this."
        yield f"  {status:<9}{claim['name']}: {claim['statement']} ({claim['detail']}){aside}"
    yield f"Wrote {result['output']}, which can go with a bug report."
