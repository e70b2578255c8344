"""What programs were written against in 0.1.0. surface.json was recorded from that release."""

import inspect

import pytest
from support import CORPUS, ROOT, TEXT, read_json

import rbln_quant
from rbln_quant.cli import main

RELEASED = read_json(ROOT / "tests" / "fixtures" / "surface.json")


def test_names():
    assert set(RELEASED["names"]) <= set(rbln_quant.__all__)
    assert all(hasattr(rbln_quant, name) for name in rbln_quant.__all__)


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_arguments_keep_their_places_and_defaults(name):
    found = []
    for parameter in inspect.signature(getattr(rbln_quant, name)).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        found.append(f"{parameter.kind.name} {parameter.name}{default}")
    positional = [entry for entry in RELEASED["functions"][name] if entry.startswith("POSITIONAL")]
    assert found[: len(positional)] == positional
    made_optional = {entry.partition("=")[0] for entry in found}
    assert set(RELEASED["functions"][name]) <= set(found) | made_optional
    assert all("=" in entry for entry in set(found) - set(RELEASED["functions"][name]))


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags(name):
    assert set(RELEASED["flags"][name]) <= {flag for each in main.commands[name].params for flag in each.opts}


def test_json_keys(out):
    results = {"quantize": rbln_quant.quantize(CORPUS / "base-llama", out, weights="int8")}
    results["recipe"] = results["quantize"]["recipe"]
    results["inspect"] = rbln_quant.inspect(out)
    results["evaluate"] = rbln_quant.evaluate(out, data=TEXT, samples=1)
    results["generate"] = rbln_quant.generate(out, "a", max_new_tokens=1)
    results["report"] = rbln_quant.report(out, out / "page.html")
    for name, keys in RELEASED["keys"].items():
        assert set(keys) <= results[name].keys(), name


@pytest.mark.parametrize(
    "options",
    [{"weights": None}, {"weights": "int3"}, {"weights": "int8", "samples": 0}, {"weights": "int8", "seed": 1.5}],
)
def test_invalid_arguments_are_usage_errors(options, out):
    with pytest.raises(rbln_quant.UsageError):
        rbln_quant.quantize(CORPUS / "base-llama", out, **options)
