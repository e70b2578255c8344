"""`selftest` on pretended NPUs: one that is right in 16 bits, and others that are each wrong in one way."""

import json
from pathlib import Path

import pytest
from support import ATOM, REBEL, read_json

from rbln_quant.compiler import claims

FAULTS = {
    "int4 stops at -7": "int4_range",
    "int8 activations are truncated": "int8_rounding",
    "int8 activations overflow": "int8_saturation",
    "only the loader's layers are quantized": "from_model",
    "fp8 has another bias": "fp8",
    "fp8 does not compile": "fp8",
    "fp8 activations are truncated": "fp8_rounding",
    "fp8 activations overflow": "fp8_saturation",
    "the KV scale is inverted": "kv_scale_direction",
    "the cache is truncated": "kv_rounding",
    "the cache overflows": "kv_saturation",
    "groups do not compile": "groups",
}


@pytest.fixture
def selftest(cli, monkeypatch):
    def run(npu=REBEL, fault=""):
        monkeypatch.setenv("RBLN_FORCE_NPU_NAME", npu)
        monkeypatch.setenv("NPU_HOST_BFLOAT16", "1")
        monkeypatch.setenv("NPU_HOST_FAULT", fault)
        result = cli("selftest", "--npu", npu, "--json")
        return result.exit_code, {claim["name"]: claim["status"] for claim in json.loads(result.stdout)["claims"]}

    return run


def test_every_claim_holds_on_an_honest_npu(selftest):
    assert selftest() == (0, dict.fromkeys(["int8", *FAULTS.values()], "holds"))
    saved = Path("rbln-quant-selftest.json")
    assert read_json(saved)["passed"] and read_json(saved)["versions"]["optimum-rbln"]
    assert list(Path().iterdir()) == [saved]


@pytest.mark.parametrize(("fault", "claim"), FAULTS.items())
def test_a_fault_fails_its_claim_and_not_its_neighbours(fault, claim, selftest, monkeypatch):
    family = claim.partition("_")[0]
    related = [check for check in claims.CHECKS if check.name == "int8" or check.name.startswith(family)]
    monkeypatch.setattr(claims, "CHECKS", related)
    status, found = selftest(fault=fault)
    assert [name for name, outcome in found.items() if outcome == "fails"] == [claim]
    assert status == (claim != "groups")


def test_atom_passes_without_fp8(selftest, monkeypatch):
    monkeypatch.setattr(
        claims, "CHECKS", [check for check in claims.CHECKS if check.name in ("int8", "fp8", "fp8_rounding")]
    )
    assert selftest(ATOM, "fp8 does not compile") == (0, {"int8": "holds", "fp8": "fails", "fp8_rounding": "not run"})


@pytest.mark.parametrize(("present", "phrase"), [("", "finds none"), (ATOM, f"--npu {ATOM}")])
def test_without_that_npu(present, phrase, cli, monkeypatch):
    monkeypatch.setenv("RBLN_FORCE_NPU_NAME", present)
    result = cli("selftest", "--npu", REBEL)
    assert result.exit_code == 3 and phrase in result.stderr and not list(Path().iterdir())
